import * as React from 'react';
import uPlot from 'uplot';

import type { Curve } from '../../api';
import { counted, formatNumber } from '../../common';
import { Action } from '../controls';
import { colourOf, createPlot, dashOf, keepFitting, markRestarts } from './plot';

/** Holds one job's curve of a metric. */
export interface Trace {
  pen: number;
  label: string;
  curve: Curve;
}

type Range = { min: number; max: number };

const KEYS = 'Left and right read values, plus and minus zoom, and 0 shows all.';

export function Chart({ name, traces }: { name: string; traces: Trace[] }): JSX.Element {
  const node = React.useRef<HTMLDivElement>(null);
  const [plot, setPlot] = React.useState<uPlot | null>(null);
  const [logarithmic, setLogarithmic] = React.useState(false);
  const [zoom, setZoom] = React.useState<Range | null>(null);
  const [cursor, setCursor] = React.useState<number | null>(null);
  const data = React.useMemo(() => aligned(traces, logarithmic), [traces, logarithmic]);
  const steps = data[0];
  const pens = traces.map(trace => trace.pen).join();
  const drawn = React.useRef(traces);
  React.useEffect(() => {
    drawn.current = traces;
  });

  React.useEffect(() => {
    const plot = createPlot(node.current!, pens.split(',').map(Number), logarithmic, {
      draw: [plot => drawn.current.forEach(({ pen, curve }) => markRestarts(plot, pen, curve.restarts))],
      setCursor: [plot => setCursor(plot.cursor.idx ?? null)],
      setSelect: [
        plot => {
          const { left, width } = plot.select;
          if (width > 3) {
            setZoom({ min: plot.posToVal(left, 'x'), max: plot.posToVal(left + width, 'x') });
          }
          plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
        },
      ],
    });
    const stopFitting = keepFitting(plot, node.current!);
    setPlot(plot);
    return () => {
      stopFitting();
      plot.destroy();
    };
  }, [pens, logarithmic]);

  React.useEffect(() => {
    if (plot?.root.isConnected) {
      plot.batch(() => {
        plot.setData(data);
        if (zoom) {
          plot.setScale('x', zoom);
        }
      });
    }
  }, [plot, data, zoom]);

  const onKeyDown = (event: React.KeyboardEvent) => {
    if (!plot || !steps.length || event.ctrlKey || event.metaKey || event.altKey) {
      return;
    }
    const [first, last] = plot.series[0].idxs ?? [0, steps.length - 1];
    const here = Math.min(cursor ?? last, steps.length - 1);
    const stride = event.shiftKey ? Math.ceil((last - first) / 10) : 1;
    const moves: Record<string, number> = {
      ArrowLeft: here - stride,
      ArrowRight: here + stride,
      Home: first,
      End: last,
    };
    const factors: Record<string, number> = { '+': 0.5, '=': 0.5, '-': 2, '0': Infinity, Escape: Infinity };
    if (event.key in moves) {
      const index = Math.min(Math.max(moves[event.key], first), last);
      plot.setCursor({ left: Math.max(0, plot.valToPos(steps[index], 'x')), top: 0 });
      setCursor(index);
    } else if (event.key in factors) {
      const whole = { min: steps[0], max: steps[steps.length - 1] };
      setZoom(zoomed(zoom ?? whole, whole, steps[here], factors[event.key]));
    } else {
      return;
    }
    event.preventDefault();
  };

  const step = cursor === null ? undefined : steps[cursor];
  return (
    <figure className="dtrain-chart" aria-label={name}>
      <figcaption>
        <h3 title={name}>{name}</h3>
        {zoom && <Action label="Reset zoom" onClick={() => setZoom(null)} />}
        <label>
          <input type="checkbox" checked={logarithmic} onChange={() => setLogarithmic(!logarithmic)} />
          Log scale
        </label>
      </figcaption>
      <div
        ref={node}
        className="dtrain-chart-plot"
        role="application"
        aria-label={`Curve of ${name}. ${KEYS}`}
        tabIndex={0}
        onKeyDown={onKeyDown}
        onDoubleClick={() => setZoom(null)}
        onBlur={() => plot?.setCursor({ left: -10, top: -10 })}
      />
      <ul className="dtrain-chart-legend" aria-live={step === undefined ? 'off' : 'polite'}>
        {traces.map(trace => (
          <Reading key={trace.pen} trace={trace} step={step} />
        ))}
      </ul>
    </figure>
  );
}

/** Shows a trace's value nearest to a step, or else its latest. */
function Reading({ trace, step }: { trace: Trace; step?: number }): JSX.Element {
  const { steps, values, restarts } = trace.curve;
  const index =
    step === undefined
      ? steps.length - 1
      : steps.reduce(
          (best, each, index) => (Math.abs(each - step) <= Math.abs(steps[best] - step) ? index : best),
          0,
        );
  const value = values[index];
  return (
    <li>
      <Swatch pen={trace.pen} />
      <span className="dtrain-chart-job">{trace.label}</span>
      {restarts.length > 0 && (
        <span className="dtrain-job-muted" title={`At step ${restarts.join(', ')}`}>
          ┊ {counted(restarts.length, 'restart')} ·
        </span>
      )}
      <span className="dtrain-job-muted">step {steps[index].toLocaleString('en-US')}</span>
      <strong>{value === null ? 'not finite' : formatNumber(value)}</strong>
    </li>
  );
}

export function Swatch({ pen }: { pen: number }): JSX.Element {
  return (
    <svg className="dtrain-chart-swatch" width={28} height={8} aria-hidden>
      <path
        d="M0 4H28"
        style={{ stroke: `var(${colourOf(pen)})` }}
        strokeWidth={2}
        strokeDasharray={dashOf(pen).join()}
      />
    </svg>
  );
}

function aligned(traces: Trace[], logarithmic: boolean): uPlot.AlignedData {
  const drawable = (value: number | null) => (logarithmic && value !== null && value <= 0 ? null : value);
  return uPlot.join(traces.map(({ curve }) => [curve.steps, curve.values.map(drawable)]));
}

/** Returns the range scaled about a point by `factor`, or null once it holds everything. */
function zoomed(range: Range, whole: Range, centre: number, factor: number): Range | null {
  const width = (range.max - range.min) * factor;
  if (!(width < whole.max - whole.min)) {
    return null;
  }
  const min = Math.min(Math.max(centre - width / 2, whole.min), whole.max - width);
  return width > 1e-6 * (whole.max - whole.min) ? { min, max: min + width } : range;
}
