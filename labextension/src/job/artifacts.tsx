import { downloadIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { Api, JobDetail } from '../api';
import { formatSize, isLive } from '../common';
import { Action, Empty, Problem } from './controls';
import { ScrollPane, useRefreshOn, useTabPolled } from './tabs';

const PAGE = 100;
const LIVE_PAUSE = 3000;

export function Artifacts({ api, job }: { api: Api; job: JobDetail }): JSX.Element {
  const [offset, setOffset] = React.useState(0);
  const live = isLive(job.state);
  const { data, error, refresh } = useTabPolled(
    React.useCallback(
      signal => api.artifacts(job.id, { offset, limit: PAGE }, signal),
      [api, job.id, offset],
    ),
    live ? LIVE_PAUSE : null,
  );
  useRefreshOn(`${live} ${job.artifact_count}`, refresh);
  const total = data?.total ?? 0;
  const turn = (label: string, to: number) => {
    const exists = to >= 0 && to < total;
    return <Action label={label} aria-disabled={!exists} onClick={() => exists && setOffset(to)} />;
  };
  return (
    <>
      {(total > PAGE || offset > 0) && (
        <div className="dtrain-job-toolbar">
          {turn('Previous', offset - PAGE)}
          {turn('Next', offset + PAGE)}
          <span className="dtrain-job-muted">
            {offset + 1}–{Math.min(offset + PAGE, total)} of {total.toLocaleString('en-US')}
          </span>
        </div>
      )}
      <Problem error={error} />
      {data && !total && (
        <Empty>{live ? 'No artifact has arrived yet.' : 'The job left no artifacts.'}</Empty>
      )}
      {data && total > 0 && (
        <ScrollPane label="Artifacts">
          <table className="dtrain-job-table">
            <thead>
              <tr>
                <th className="dtrain-job-wide">File</th>
                <th className="dtrain-job-number">Size</th>
              </tr>
            </thead>
            <tbody>
              {data.artifacts.map(({ path, size }) => (
                <tr key={path}>
                  <td className="dtrain-job-wide">
                    <a href={api.artifactUrl(job.id, path)} download title={`Download ${path}`}>
                      <downloadIcon.react tag="span" width="14px" height="14px" aria-hidden />
                      {path}
                    </a>
                  </td>
                  <td className="dtrain-job-number">{formatSize(size)}</td>
                </tr>
              ))}
            </tbody>
          </table>
        </ScrollPane>
      )}
    </>
  );
}
