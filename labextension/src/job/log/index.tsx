import { HTMLSelect } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { Api, JobDetail } from '../../api';
import { counted, isLive } from '../../common';
import { Action, Empty, Problem, SearchBox } from '../controls';
import { useRefreshOn, useTabPolled } from '../tabs';
import { Rows } from './rows';
import { type End, LogBuffer } from './buffer';

const LIVE_PAUSE = 200;
const ONE_FRAME = 20; // time for the rows to be drawn, which shows whether more are needed

export function Log({ api, job }: { api: Api; job: JobDetail }): JSX.Element {
  const [rank, setRank] = React.useState<number>();
  const [search, setSearch] = React.useState('');
  const [, redraw] = React.useReducer((count: number) => count + 1, 0);
  const buffer = React.useMemo(
    () => new LogBuffer(cursor => api.logs(job.id, { ...cursor, rank, search: search || undefined })),
    [api, job.id, rank, search],
  );
  const live = isLive(job.state);
  const { error, refresh } = useTabPolled(
    React.useCallback(() => buffer.advance(), [buffer]),
    () => (buffer.isBehind ? ONE_FRAME : live ? LIVE_PAUSE : null),
  );
  const { isBehind, following, rows } = buffer;
  React.useEffect(() => {
    if (isBehind) {
      refresh();
    }
  }, [isBehind, refresh]);
  // The last lines may come with the end of the job, or after it.
  useRefreshOn(live ? '' : `${job.log_lines} ${following}`, refresh);

  const jump = (to: End) => {
    buffer.jump(to);
    redraw();
  };
  const toggleFollowing = () => {
    if (following) {
      buffer.following = false;
      redraw();
    } else {
      jump('end');
    }
  };

  const busy = search ? 'Searching…' : 'Reading…';
  const nothing = search
    ? 'No line holds this text.'
    : `Nothing ${live ? 'has been printed yet' : 'was printed'}.`;
  return (
    <>
      <div className="dtrain-job-toolbar">
        <HTMLSelect
          aria-label="Rank"
          value={rank ?? ''}
          onChange={event => setRank(event.target.value ? Number(event.target.value) : undefined)}
        >
          <option value="">All ranks</option>
          {job.ranks.map(({ rank }) => (
            <option key={rank} value={rank}>
              Rank {rank}
            </option>
          ))}
        </HTMLSelect>
        <SearchBox label="Search the log" onSearch={setSearch} />
        <Action label="Start" title="Go to the start of the log (Home)" onClick={() => jump('start')} />
        <Action label="End" title="Go to the end of the log (End)" onClick={() => jump('end')} />
        {live && (
          <label>
            <input type="checkbox" checked={following} onChange={toggleFollowing} />
            Follow
          </label>
        )}
        <span className="dtrain-job-muted dtrain-job-aside">
          {isBehind && !error && (search || !rows.length) ? busy : counted(job.log_lines, 'line')}
        </span>
      </div>
      <Problem error={error} />
      {!rows.length && !isBehind && <Empty>{nothing}</Empty>}
      <Rows
        key={`${rank} ${search}`}
        buffer={buffer}
        search={search}
        tagged={rank === undefined}
        onMove={redraw}
        onJump={jump}
      />
    </>
  );
}
