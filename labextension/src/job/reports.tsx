/** The tabs that only say what the job's own record holds. */

import * as React from 'react';

import type { JobDetail } from '../api';
import { Message } from '../common';
import { Empty } from './controls';
import { Printed } from './log/line';
import { Sheet } from './tabs';

export function Failure({ failure }: { failure: NonNullable<JobDetail['failure']> }): JSX.Element {
  return (
    <Sheet label="Error">
      <div className="dtrain-job-report">
        <h3>{failure.summary}</h3>
        {failure.traceback && (
          <div className="dtrain-job-traceback">
            <Printed text={failure.traceback} />
          </div>
        )}
        {failure.hint && <Message>{failure.hint}</Message>}
      </div>
    </Sheet>
  );
}

export function Receipt({ job }: { job: JobDetail }): JSX.Element {
  const [summary, ...lines] = job.receipt;
  if (!summary && !job.pull.length && !job.notes.length) {
    return <Empty>This job has no receipt.</Empty>;
  }
  return (
    <Sheet label="Receipt">
      <div className="dtrain-job-report">
        {summary && <h3>{summary}</h3>}
        {lines.length > 0 && <Printed text={lines.join('\n')} />}
        {job.pull.length > 0 && <p>Variables to return: {job.pull.join(', ')}</p>}
        {job.notes.map((note, index) => (
          <Message key={index}>{note}</Message>
        ))}
      </div>
    </Sheet>
  );
}
