import { closeIcon, HTMLSelect } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { Api, Job, JobDetail } from '../../api';
import { isLive, Message } from '../../common';
import { Action, Empty, Problem, SearchBox } from '../controls';
import { ScrollPane, useRefreshOn, useTabPolled } from '../tabs';
import { Swatch } from './chart';
import { byMetric, Charts, freePen, type Overlay, read } from './overlays';
import { PENS } from './plot';

const CURVES_PAUSE = 1000;
const OTHERS_PAUSE = 3000;

export function Curves({ api, job }: { api: Api; job: JobDetail }): JSX.Element {
  const [overlays, setOverlays] = React.useState<Overlay[]>([]);
  const { id } = job;
  const own = useTabPolled(
    React.useCallback(signal => api.curves(id, signal), [api, id]),
    ({ complete }) => (isLive(job.state) || !complete ? CURVES_PAUSE : null),
  );
  useRefreshOn(job.state, own.refresh);
  const others = useTabPolled(
    React.useCallback(signal => Promise.all(overlays.map(each => read(api, each, signal))), [api, overlays]),
    overlays.length ? OTHERS_PAUSE : null,
  );

  const label = labelOf(job);
  const charts = React.useMemo(
    () => byMetric([{ pen: 0, label, curves: own.data?.curves ?? [] }, ...(others.data ?? [])]),
    [label, own.data, others.data],
  );
  const add = (other: Job) => {
    const pen = freePen([{ pen: 0 }, ...overlays]);
    setOverlays([...overlays, { pen, id: other.id, label: labelOf(other) }]);
  };

  return (
    <>
      <div className="dtrain-job-toolbar">
        <Chooser api={api} taken={[id, ...overlays.map(each => each.id)]} onChoose={add} />
        {overlays.map(overlay => (
          <span key={overlay.id} className="dtrain-job-overlay">
            <Swatch pen={overlay.pen} />
            <span className="dtrain-chart-job">{overlay.label}</span>
            <Action
              label=""
              icon={closeIcon}
              aria-label={`Remove ${overlay.label}`}
              onClick={event => {
                event.currentTarget.closest('.dtrain-job-toolbar')?.querySelector('input')?.focus();
                setOverlays(overlays.filter(each => each !== overlay));
              }}
            />
          </span>
        ))}
        <span className="dtrain-job-muted dtrain-job-aside">
          {own.data?.complete === false ? 'Still reading…' : charts.length > 0 && 'Drag to zoom'}
        </span>
      </div>
      <Problem error={own.error} />
      {!own.error &&
        others.data?.map(
          ({ pen, label, problem }) =>
            problem && (
              <Message key={pen} kind="warning">
                {label}: {problem}
              </Message>
            ),
        )}
      <ScrollPane label="Curves">
        {own.data?.complete && !charts.length && (
          <Empty>
            No metrics. Print a line such as <code>step 10 loss=0.25</code>, or call{' '}
            <code>dtrain.log(loss=0.25)</code>.
          </Empty>
        )}
        <Charts charts={charts} />
      </ScrollPane>
    </>
  );
}

interface ChooserProps {
  api: Api;
  taken: string[];
  onChoose: (job: Job) => void;
}

function Chooser({ api, taken, onChoose }: ChooserProps): JSX.Element {
  const [search, setSearch] = React.useState('');
  const [chosen, setChosen] = React.useState('');
  const { data } = useTabPolled(
    React.useCallback(signal => api.jobs({ search }, signal), [api, search]),
    OTHERS_PAUSE,
  );
  const jobs = (data?.jobs ?? []).filter(job => job.state !== 'damaged' && !taken.includes(job.id));
  const job = jobs.find(job => job.id === chosen) ?? jobs.at(0);
  const full = taken.length >= PENS;
  return (
    <>
      <SearchBox label="Find another job" onSearch={setSearch} />
      <HTMLSelect
        aria-label="Job to overlay"
        value={job?.id ?? ''}
        onChange={event => setChosen(event.target.value)}
      >
        {!job && <option value="">No other job</option>}
        {jobs.map(job => (
          <option key={job.id} value={job.id}>
            {labelOf(job)}
          </option>
        ))}
      </HTMLSelect>
      <Action
        label="Overlay"
        title={full ? `A chart holds ${PENS} jobs at most` : "Draw that job's curves over these"}
        aria-disabled={!job || full}
        onClick={() => job && !full && onChoose(job)}
      />
    </>
  );
}

/** Returns a job's name with its id, since runs of one cell often share a name. */
function labelOf({ id, name }: Job): string {
  return name && !id.includes(name) ? `${name} (${id})` : id;
}
