import { notebookIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { Job } from '../api';
import { formatAge, formatAttempt, formatNumber, formatSwept, JobCommand, StateBadge } from '../common';
import { IconButton, IconLink } from './buttons';
import { nameOf } from './dialogs';
import { Row, type RowProps } from './row';

export function JobRow({ job, ...shared }: RowProps & { job: Job }): React.ReactElement {
  const { run, tabIndex } = shared;
  const remark = job.error || job.activity;
  const facts = [formatAttempt(job), ...(job.trial ? [] : [job.backend, job.shape])].filter(Boolean);
  return (
    <Row
      {...shared}
      of={job}
      noun="job"
      commands={JobCommand}
      marks={{ 'data-job': job.id, 'data-trial-of': job.trial?.sweep }}
      summary={{ title: describe(job), onClick: () => run(JobCommand.open, job.id) }}
      actions={
        <>
          <IconLink href={job.link} label={`Open in ${job.backend}`} tabIndex={tabIndex} />
          {job.notebook && (
            <IconButton
              icon={notebookIcon}
              label="Go to cell"
              tabIndex={tabIndex}
              onClick={() => run(JobCommand.showCell, job.id)}
            />
          )}
        </>
      }
    >
      <span className="dtrain-row-name">
        {job.trial ? `${job.trial.number}: ${formatSwept(job)}` : job.name || job.id}
      </span>
      {!job.trial && <span className="dtrain-row-age">{formatAge(job.submitted_at)}</span>}
      <span className="dtrain-row-status">
        <StateBadge state={job.state} />
        <Metric metrics={job.metrics} />
      </span>
      {facts.length > 0 && <span className="dtrain-row-facts">{facts.join(' · ')}</span>}
      {remark && <span className="dtrain-row-remark">{remark}</span>}
    </Row>
  );
}

function Metric({ metrics }: Pick<Job, 'metrics'>): React.ReactElement | null {
  const [first] = Object.entries(metrics);
  return first ? (
    <span className="dtrain-row-metric">
      <span className="dtrain-row-metric-name">{first[0]}</span> <span>{formatNumber(first[1])}</span>
    </span>
  ) : null;
}

/** Returns the tooltip, which has what the row cuts short or leaves out. */
function describe(job: Job): string {
  const submitted = job.submitted_at && `Submitted ${new Date(job.submitted_at).toLocaleString()}`;
  const metrics = Object.entries(job.metrics).map(([name, value]) => `${name} ${formatNumber(value)}`);
  return [nameOf(job), formatSwept(job), job.notebook, submitted, ...metrics, job.error || job.activity]
    .filter(Boolean)
    .join('\n');
}
