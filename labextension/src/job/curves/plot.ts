/** Sets up uPlot in Lab's colours. It is given only numbers; React shows all names, as text. */

import uPlot from 'uplot';

import { formatNumber } from '../../common';

/** Each job has a dash pattern as well as a colour. */
const DASHES = [[], [8, 4], [2, 3], [10, 3, 2, 3], [4, 8], [10, 3, 2, 3, 2, 3]];

/** How many distinct pens there are. A pen is a colour and a dash pattern. */
export const PENS = 2 * DASHES.length;

const HEIGHT = 220;

export function colourOf(pen: number): string {
  return `--dtrain-curve-${pen % DASHES.length}`;
}

export function dashOf(pen: number): number[] {
  return DASHES[(pen + 2 * Math.floor(pen / DASHES.length)) % DASHES.length];
}

/** Draws a vertical dotted line at each of these steps, in its pen's colour. */
export function markRestarts(plot: uPlot, pen: number, steps: number[]): void {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.strokeStyle = getComputedStyle(plot.root).getPropertyValue(colourOf(pen));
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([2 * devicePixelRatio, 3 * devicePixelRatio]);
  ctx.beginPath();
  for (const x of steps.map(step => plot.valToPos(step, 'x', true))) {
    if (x >= bbox.left && x <= bbox.left + bbox.width) {
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
    }
  }
  ctx.stroke();
  ctx.restore();
}

/** Creates an empty plot with a series for each pen. */
export function createPlot(
  node: HTMLElement,
  pens: number[],
  logarithmic: boolean,
  hooks: uPlot.Hooks.Arrays,
): uPlot {
  const variable = (name: string) => () => getComputedStyle(node).getPropertyValue(name);
  const rule = { stroke: variable('--jp-border-color2'), width: 1 };
  const axis = {
    stroke: variable('--jp-ui-font-color1'),
    font: `11px ${variable('--jp-ui-font-family')()}`,
    grid: rule,
    ticks: rule,
  };
  const options: uPlot.Options = {
    width: node.clientWidth,
    height: HEIGHT,
    legend: { show: false },
    cursor: { y: false, drag: { x: true, y: false, setScale: false } },
    scales: { x: { time: false }, y: { distr: logarithmic ? 3 : 1 } },
    axes: [
      { ...axis, size: 30, space: 70 },
      {
        ...axis,
        size: 64,
        values: (_, ticks) => ticks.map(tick => (tick === null ? '' : formatNumber(tick))),
      },
    ],
    series: [
      {},
      ...pens.map(pen => ({
        stroke: variable(colourOf(pen)),
        dash: dashOf(pen).map(length => length * devicePixelRatio),
        width: 1.5,
        points: { size: 5, fill: variable(colourOf(pen)) },
      })),
    ],
    hooks,
  };
  return new uPlot(options, [[], ...pens.map(() => [])], node);
}

/** Keeps the plot as wide as its node and in the theme's colours. Returns a function that stops this. */
export function keepFitting(plot: uPlot, node: HTMLElement): () => void {
  const size = new ResizeObserver(
    () => node.clientWidth && plot.setSize({ width: node.clientWidth, height: HEIGHT }),
  );
  const theme = new MutationObserver(() => plot.redraw(false));
  size.observe(node);
  theme.observe(document.body, { attributeFilter: ['data-jp-theme-name'] });
  return () => [size, theme].forEach(observer => observer.disconnect());
}
