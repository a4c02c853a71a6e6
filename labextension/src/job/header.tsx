import { deleteIcon, launchIcon, notebookIcon, stopIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { JobDetail } from '../api';
import {
  formatAge,
  formatAttempt,
  formatElapsed,
  formatHours,
  formatSwept,
  formatTimeLimit,
  isLive,
  JobCommand,
  StateBadge,
  SweepCommand,
} from '../common';
import { curvesIcon } from '../common/icon';
import { Action } from './controls';

interface Props {
  id: string;
  /** Absent while the job can't be read. */
  job?: JobDetail;
  damaged: boolean;
  run: (command: string, id?: string) => void;
}

export function Header({ id, job, damaged, run }: Props): JSX.Element {
  const state = damaged ? 'damaged' : job?.state;
  return (
    <header className="dtrain-job-header">
      <div className="dtrain-job-title">
        <h2>{job?.name || id}</h2>
        <span role="status">{state && <StateBadge state={state} />}</span>
        <span className="dtrain-job-muted">{job?.activity}</span>
        <span className="dtrain-job-aside">
          {job?.link && /^https?:\/\//i.test(job.link) && (
            <a href={job.link} title={job.link} target="_blank" rel="noopener noreferrer">
              <launchIcon.react tag="span" width="14px" height="14px" aria-hidden />
              Console
            </a>
          )}
          {job?.trial && (
            <Action
              label="Sweep"
              title={job.trial.name}
              icon={curvesIcon}
              onClick={() => run(SweepCommand.open, job.trial?.sweep)}
            />
          )}
          {job?.notebook && (
            <Action
              label="Show cell"
              title={job.notebook}
              icon={notebookIcon}
              onClick={() => run(JobCommand.showCell)}
            />
          )}
          {state &&
            (isLive(state) ? (
              <Action label="Cancel" icon={stopIcon} onClick={() => run(JobCommand.cancel)} />
            ) : (
              <Action label="Delete" icon={deleteIcon} onClick={() => run(JobCommand.delete)} />
            ))}
        </span>
      </div>
      {job && <div className="dtrain-job-muted">{facts(job).join(' · ')}</div>}
    </header>
  );
}

function facts(job: JobDetail): string[] {
  return [
    job.name && job.id,
    formatSwept(job),
    formatAttempt(job),
    job.backend,
    job.shape,
    job.framework === 'none' ? '' : job.framework,
    job.submitted_at ? `submitted ${formatAge(job.submitted_at)}` : '',
    job.submitted_at
      ? `${job.started_at ? (isLive(job.state) ? 'running for' : 'ran for') : 'waited'} ${formatElapsed(job)}`
      : '',
    formatTimeLimit(job),
    ...formatHours(job.usage),
  ].filter(Boolean);
}
