import * as React from 'react';

import type { Api, JobDetail, Stacks } from '../api';
import { Action, Empty, Problem } from './controls';
import { Printed } from './log/line';
import { ScrollPane } from './tabs';

export function RankStacks({ api, job }: { api: Api; job: JobDetail }): JSX.Element {
  const [{ taken, error, busy }, setAsked] = React.useState<{ taken?: Stacks; error?: Error; busy?: true }>(
    {},
  );
  const stacks = taken && taken.taken_at >= (job.stacks?.taken_at ?? '') ? taken : job.stacks;
  const possible = job.state === 'running' && !busy;

  function take(): void {
    setAsked({ taken, busy: true });
    api.takeStacks(job.id).then(
      fresh => setAsked({ taken: fresh }),
      (error: Error) => setAsked({ taken, error }),
    );
  }

  return (
    <>
      <div className="dtrain-job-toolbar">
        <Action label="Take stacks now" aria-disabled={!possible} onClick={() => possible && take()} />
        <span className="dtrain-job-muted" role="status">
          {busy ? 'Asking every rank…' : stacks && `Taken ${new Date(stacks.taken_at).toLocaleString()}`}
        </span>
      </div>
      <Problem error={error} />
      <ScrollPane label="Stacks">
        {stacks ? (
          <div className="dtrain-job-report">
            <h3>{stacks.headline}</h3>
            {stacks.groups.map(({ who, where, frames, odd }) => (
              <details key={who} className="dtrain-job-stack" data-odd={odd} open={odd}>
                <summary>
                  <strong>{who}</strong>: {where}
                  {odd && <strong className="dtrain-job-odd"> ◀ odd one out</strong>}
                </summary>
                <Printed text={frames} />
              </details>
            ))}
          </div>
        ) : (
          <Empty>Stacks show where each rank is. Taking them leaves the job running.</Empty>
        )}
      </ScrollPane>
    </>
  );
}
