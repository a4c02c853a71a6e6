/** Renders the tabs that need no request of their own: Error, Attempts and Receipt. */

import * as React from 'react';

import type { JobDetail } from '../api';
import { Message, StateBadge } from '../common';
import { Empty } from './controls';
import { Printed } from './log/line';
import { ScrollPane } from './tabs';

export function Failure({ failure }: { failure: NonNullable<JobDetail['failure']> }): JSX.Element {
  return (
    <ScrollPane label="Error">
      <div className="dtrain-job-report">
        <h3>{failure.summary}</h3>
        {failure.traceback && (
          <div className="dtrain-job-traceback">
            <Printed text={failure.traceback} />
          </div>
        )}
        {failure.hint && <Message>{failure.hint}</Message>}
      </div>
    </ScrollPane>
  );
}

export function Attempts({ job }: { job: JobDetail }): JSX.Element {
  const starts = ['', ...job.attempts.map(each => each.resumed_from || 'No checkpoint: began again')];
  return (
    <ScrollPane label="Attempts">
      <table className="dtrain-job-table">
        <thead>
          <tr>
            <th>Attempt</th>
            <th>Resumed from</th>
            <th>Ended</th>
            <th>Outcome</th>
          </tr>
        </thead>
        <tbody>
          {starts.map((start, index) => {
            const earlier = job.attempts.at(index);
            const endedAt = (earlier ?? job).ended_at;
            return (
              <tr key={index}>
                <th scope="row">{index + 1}</th>
                <td>{start}</td>
                <td>{endedAt && new Date(endedAt).toLocaleString()}</td>
                <td>{earlier ? earlier.cause : <StateBadge state={job.state} />}</td>
              </tr>
            );
          })}
        </tbody>
      </table>
    </ScrollPane>
  );
}

export function Receipt({ job }: { job: JobDetail }): JSX.Element {
  const [summary, ...lines] = job.receipt;
  if (!summary && !job.pull.length && !job.notes.length) {
    return <Empty>This job has no receipt.</Empty>;
  }
  return (
    <ScrollPane label="Receipt">
      <div className="dtrain-job-report">
        {summary && <h3>{summary}</h3>}
        {lines.length > 0 && <Printed text={lines.join('\n')} />}
        {job.pull.length > 0 && <p>Variables asked for: {job.pull.join(', ')}</p>}
        {job.kept.length > 0 && <p>Variables kept: {job.kept.join(', ')}</p>}
        {job.notes.map((note, index) => (
          <Message key={index}>{note}</Message>
        ))}
      </div>
    </ScrollPane>
  );
}
