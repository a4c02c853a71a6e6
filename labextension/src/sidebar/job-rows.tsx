/** Renders the rows of jobs and sweeps. Tab stops at one of them, and the arrows move among them. */

import React, { useLayoutEffect, useRef, useState } from 'react';

import type { Job, SweepRow } from '../api';
import { JobRow } from './job-row';
import type { Run } from './row';
import { SweepGroup } from './sweep-row';

/** Focuses the row at that index under `parent`, or the nearest. */
export function focusRow(parent: Element | null, index: number): void {
  const rows = parent?.querySelectorAll<HTMLElement>('.dtrain-row-summary') ?? [];
  rows[Math.min(Math.max(index, 0), rows.length - 1)]?.focus();
}

interface Props {
  /** The trials of an unfolded sweep follow it. */
  jobs: (Job | SweepRow)[];
  run: Run;
  unfolded: string[];
  onUnfold: (sweeps: string[]) => void;
}

export function JobRows({ jobs, run, unfolded, onUnfold }: Props): React.ReactElement {
  const list = useRef<HTMLUListElement>(null);
  const [currentId, setCurrentId] = useState<string>();
  const current = Math.max(
    0,
    jobs.findIndex(job => job.id === currentId),
  );

  // When the focused job is deleted or filtered out, the one that takes its place gets the focus.
  const removedFocusIndex = useRef<number | null>(null);
  useLayoutEffect(() => {
    if (removedFocusIndex.current !== null) {
      focusRow(list.current, removedFocusIndex.current);
      removedFocusIndex.current = null;
    }
  });

  function move(event: React.KeyboardEvent): void {
    const targets = { ArrowUp: current - 1, ArrowDown: current + 1, Home: 0, End: jobs.length - 1 };
    if (event.key in targets) {
      event.preventDefault();
      focusRow(list.current, targets[event.key as keyof typeof targets]);
    }
  }

  return (
    <ul className="dtrain-rows" aria-label="Jobs" ref={list} onKeyDown={move}>
      {jobs.map((job, index) => {
        const { id } = job;
        const shared = {
          run,
          removedFocusIndex,
          tabIndex: index === current ? 0 : -1,
          onFocus: () => setCurrentId(id),
        };
        const others = unfolded.filter(each => each !== id);
        return 'counts' in job ? (
          <SweepGroup
            key={id}
            sweep={job}
            unfolded={unfolded.includes(id)}
            onFold={open => onUnfold(open ? [...others, id] : others)}
            {...shared}
          />
        ) : (
          <JobRow key={id} job={job} {...shared} />
        );
      })}
    </ul>
  );
}
