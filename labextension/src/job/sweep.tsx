/** Renders a sweep's page: its trials' curves overlaid, and a table from which to choose them. */

import { deleteIcon, stopIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { Job, Sweep } from '../api';
import {
  formatAttempt,
  formatElapsed,
  formatHours,
  formatNumber,
  formatSwept,
  isLive,
  JobCommand,
  Message,
  StateBadge,
  SweepCommand,
  tally,
} from '../common';
import { usePolled } from '../polling';
import { Action } from './controls';
import { Swatch } from './curves/chart';
import { byMetric, Charts, freePen, type Overlay, read } from './curves/overlays';
import { PENS } from './curves/plot';
import { useSubject } from './subject';
import { ScrollPane, useRefreshOn } from './tabs';
import type { PageProps, Services } from './view';

const CURVES_PAUSE = 2000;
const MOST_METRICS = 6;

export function SweepPage({ id, onName, ...services }: PageProps): JSX.Element {
  const { api, commands } = services;
  const load = React.useCallback((signal: AbortSignal) => api.sweep(id, signal), [api, id]);
  const { data: sweep, error, refresh } = useSubject(id, load, onName);
  const run = (command: string) => void commands.execute(command, { id }).finally(refresh);
  return (
    <>
      <header className="dtrain-job-header">
        <div className="dtrain-job-title">
          <h2>{sweep?.name || id}</h2>
          <span role="status">{sweep && <StateBadge state={sweep.state} />}</span>
          <span className="dtrain-job-aside">
            {sweep &&
              (isLive(sweep.state) ? (
                <Action label="Cancel" icon={stopIcon} onClick={() => run(SweepCommand.cancel)} />
              ) : (
                <Action label="Delete" icon={deleteIcon} onClick={() => run(SweepCommand.delete)} />
              ))}
          </span>
        </div>
        {sweep && (
          <div className="dtrain-job-muted">
            {[`sweep ${id}`, tally(sweep.counts), ...formatHours(sweep)].join(' · ')}
          </div>
        )}
      </header>
      {error && <Message kind="error">{error.message}</Message>}
      {sweep && <Comparison sweep={sweep} {...services} />}
    </>
  );
}

function Comparison({ sweep, api, commands }: Services & { sweep: Sweep }): JSX.Element {
  const { trials } = sweep;
  const [overlays, setOverlays] = React.useState(() => trials.slice(0, PENS).map(overlayOf));
  const { data, refresh } = usePolled(
    React.useCallback(signal => Promise.all(overlays.map(each => read(api, each, signal))), [api, overlays]),
    drawn => (isLive(sweep.state) || drawn.some(each => each.complete === false) ? CURVES_PAUSE : null),
  );
  useRefreshOn(sweep.state, refresh);
  const charts = React.useMemo(() => byMetric(data ?? []), [data]);
  const names = [...new Set(trials.flatMap(job => Object.keys(job.trial?.values ?? {})))];
  const metrics = [...new Set(trials.flatMap(job => Object.keys(job.metrics)))].slice(0, MOST_METRICS);
  const free = freePen(overlays);

  function row(job: Job): JSX.Element {
    const overlay = overlays.find(each => each.id === job.id);
    const toggle = () =>
      setOverlays(overlay ? overlays.filter(each => each !== overlay) : [...overlays, overlayOf(job, free)]);
    return (
      <tr key={job.id}>
        <td>
          <label title={`A chart holds ${PENS} trials at most`}>
            <input
              type="checkbox"
              aria-label={`Draw ${job.name}`}
              checked={!!overlay}
              disabled={!overlay && free < 0}
              onChange={toggle}
            />
            {overlay && <Swatch pen={overlay.pen} />}
          </label>
        </td>
        <th scope="row">
          <Action label={job.name} onClick={() => void commands.execute(JobCommand.open, { id: job.id })} />
        </th>
        <td>
          <StateBadge state={job.state} />
        </td>
        {names.map(name => (
          <td key={name}>{job.trial?.values[name]}</td>
        ))}
        {metrics.map(name => (
          <td key={name} className="dtrain-job-gauge">
            {typeof job.metrics[name] === 'number' && formatNumber(job.metrics[name])}
          </td>
        ))}
        <td className="dtrain-job-gauge">{job.started_at && formatElapsed(job)}</td>
        <td className="dtrain-job-wide">{job.error || job.activity || formatAttempt(job)}</td>
      </tr>
    );
  }

  return (
    <ScrollPane label="Trials and their curves">
      <Charts charts={charts} />
      <table className="dtrain-job-table dtrain-sweep-table">
        <thead>
          <tr>
            {['Draw', 'Trial', 'State', ...names, ...metrics, 'Time', 'Remark'].map((name, index) => (
              <th key={index}>{name}</th>
            ))}
          </tr>
        </thead>
        <tbody>{trials.map(row)}</tbody>
      </table>
    </ScrollPane>
  );
}

function overlayOf(job: Job, pen: number): Overlay {
  return { pen, id: job.id, label: formatSwept(job) || job.name };
}
