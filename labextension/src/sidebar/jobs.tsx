/** Renders the sidebar's section of jobs. The server searches and pages, so only one page is loaded. */

import React, { useCallback, useEffect, useRef, useState } from 'react';

import type { Api, Job, JobPage, SweepRow } from '../api';
import { Message } from '../common';
import { usePolled } from '../polling';
import { Filter, Filters, NO_FILTER } from './filters';
import { FirstJob } from './first-job';
import { focusRow, JobRows } from './job-rows';
import { PAGE_SIZE, Pager } from './pager';
import type { Run } from './row';
import { MOST_TRIALS } from './sweep-row';

export function Jobs({ api, run }: { api: Api; run: Run }): React.ReactElement {
  const [{ filter, offset }, setQuery] = useState({ filter: NO_FILTER, offset: 0 });
  const [unfolded, setUnfolded] = useState<string[]>([]);
  const { data: page, error } = usePolled(
    useCallback(
      (signal: AbortSignal) => loadPage(api, filter, offset, unfolded, signal),
      [api, filter, offset, unfolded],
    ),
  );
  const body = useRef<HTMLDivElement>(null);
  useEffect(() => {
    body.current?.scrollTo(0, 0);
  }, [filter, page?.offset]);

  const problem = error && <Message kind="warning">{error.message}</Message>;
  if (!page || !Object.values(page.counts).some(Boolean)) {
    return (
      <div className="dtrain-section-body">
        {problem}
        {page && <FirstJob />}
      </div>
    );
  }
  return (
    <>
      <Filters
        filter={filter}
        counts={page.counts}
        backends={page.backends}
        onChange={changed => setQuery({ filter: changed, offset: 0 })}
        onArrowDown={() => focusRow(body.current, 0)}
      />
      {problem}
      <div className="dtrain-section-body" ref={body}>
        <JobRows jobs={page.jobs} run={run} unfolded={unfolded} onUnfold={setUnfolded} />
        {page.total === 0 && (
          <p className="dtrain-section-note" role="status">
            No job matches.
          </p>
        )}
      </div>
      <Pager offset={page.offset} total={page.total} onTurn={to => setQuery({ filter, offset: to })} />
    </>
  );
}

/** Loads a page, or the last one if deletions have emptied it, with the trials of its unfolded sweeps. */
async function loadPage(
  api: Api,
  { search, state, backend }: Filter,
  offset: number,
  unfolded: string[],
  signal: AbortSignal,
): Promise<JobPage<Job | SweepRow> & { offset: number }> {
  const query = { search: search || undefined, state: state || undefined, backend: backend || undefined };
  const load = async (offset: number) => ({
    ...(await api.groupedJobs({ ...query, offset, limit: PAGE_SIZE }, signal)),
    offset,
  });
  const asked = await load(offset);
  const last = Math.max(0, Math.ceil(asked.total / PAGE_SIZE) - 1) * PAGE_SIZE;
  const page = offset > last ? await load(last) : asked;
  const trialsOf = async (sweep: string) =>
    unfolded.includes(sweep) ? (await api.jobs({ ...query, sweep, limit: MOST_TRIALS }, signal)).jobs : [];
  const rows = await Promise.all(page.jobs.map(async row => [row, ...(await trialsOf(row.id))]));
  return { ...page, jobs: rows.flat() };
}
