/** The rows of jobs. Tab stops at one of them, and the arrows move among them. */

import { deleteIcon, notebookIcon, stopIcon } from '@jupyterlab/ui-components';
import React, { useLayoutEffect, useRef, useState } from 'react';

import type { Job } from '../api';
import { formatAge, formatNumber, isLive, JobCommand, StateBadge } from '../common';
import { IconButton, IconLink } from './buttons';
import { nameOf } from './dialogs';

export type Run = (command: string, id: string) => void;

/** Focus the row at that place under `parent`, or the nearest. */
export function focusRow(parent: Element | null, index: number): void {
  const rows = parent?.querySelectorAll<HTMLElement>('.dtrain-row-summary') ?? [];
  rows[Math.min(Math.max(index, 0), rows.length - 1)]?.focus();
}

export function JobRows({ jobs, run }: { jobs: Job[]; run: Run }): React.ReactElement {
  const list = useRef<HTMLUListElement>(null);
  const [currentId, setCurrentId] = useState<string>();
  const current = Math.max(
    0,
    jobs.findIndex(job => job.id === currentId),
  );

  // When the focused job is deleted or filtered out, the one that takes its place gets the focus.
  const orphanedAt = useRef<number | null>(null);
  useLayoutEffect(() => {
    if (orphanedAt.current !== null) {
      focusRow(list.current, orphanedAt.current);
      orphanedAt.current = null;
    }
  });

  function move(event: React.KeyboardEvent): void {
    const places = { ArrowUp: current - 1, ArrowDown: current + 1, Home: 0, End: jobs.length - 1 };
    if (event.key in places) {
      event.preventDefault();
      focusRow(list.current, places[event.key as keyof typeof places]);
    }
  }

  return (
    <ul className="dtrain-rows" aria-label="Jobs" ref={list} onKeyDown={move}>
      {jobs.map((job, index) => (
        <JobRow
          key={job.id}
          job={job}
          run={run}
          orphanedAt={orphanedAt}
          tabIndex={index === current ? 0 : -1}
          onFocus={() => setCurrentId(job.id)}
        />
      ))}
    </ul>
  );
}

interface RowProps {
  job: Job;
  run: Run;
  orphanedAt: React.MutableRefObject<number | null>;
  tabIndex: number;
  onFocus: () => void;
}

function JobRow({ job, run, orphanedAt, tabIndex, onFocus }: RowProps): React.ReactElement {
  const row = useRef<HTMLLIElement>(null);
  useLayoutEffect(() => {
    const node = row.current!;
    return () => {
      if (node.contains(document.activeElement)) {
        orphanedAt.current = [...node.parentElement!.children].indexOf(node);
      }
    };
  }, [orphanedAt]);

  const live = isLive(job.state);
  const end = () => run(live ? JobCommand.cancel : JobCommand.delete, job.id);
  const remark = job.error || job.activity;
  return (
    <li
      className="dtrain-row"
      data-job={job.id}
      ref={row}
      onFocus={onFocus}
      onKeyDown={event => (event.key === 'Delete' || event.key === 'Backspace') && !event.repeat && end()}
    >
      <button
        className="dtrain-row-summary"
        title={describe(job)}
        tabIndex={tabIndex}
        onClick={() => run(JobCommand.open, job.id)}
      >
        <span className="dtrain-row-name">{job.name || job.id}</span>
        <span className="dtrain-row-age">{formatAge(job.submitted_at)}</span>
        <span className="dtrain-row-status">
          <StateBadge state={job.state} />
          <Metric metrics={job.metrics} />
        </span>
        <span className="dtrain-row-facts">{[job.backend, job.shape].filter(Boolean).join(' · ')}</span>
        {remark && <span className="dtrain-row-remark">{remark}</span>}
      </button>
      <div className="dtrain-row-actions">
        <IconLink href={job.link} label={`Open in ${job.backend}`} tabIndex={tabIndex} />
        {job.notebook && (
          <IconButton
            icon={notebookIcon}
            label="Go to cell"
            tabIndex={tabIndex}
            onClick={() => run(JobCommand.showCell, job.id)}
          />
        )}
        <IconButton
          icon={live ? stopIcon : deleteIcon}
          label={live ? 'Cancel job' : 'Delete job'}
          tabIndex={tabIndex}
          onClick={end}
        />
      </div>
    </li>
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

/** For the tooltip: what the row cuts short or leaves out. */
function describe(job: Job): string {
  const submitted = job.submitted_at && `Submitted ${new Date(job.submitted_at).toLocaleString()}`;
  const metrics = Object.entries(job.metrics).map(([name, value]) => `${name} ${formatNumber(value)}`);
  return [nameOf(job), job.notebook, submitted, ...metrics, job.error || job.activity]
    .filter(Boolean)
    .join('\n');
}
