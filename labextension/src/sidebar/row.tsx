/** Renders the parts that the rows of jobs and of sweeps share. */

import { deleteIcon, stopIcon } from '@jupyterlab/ui-components';
import React, { useLayoutEffect, useRef } from 'react';

import type { Job } from '../api';
import { isLive } from '../common';
import { IconButton } from './buttons';

export type Run = (command: string, id: string) => void;

export interface RowProps {
  run: Run;
  removedFocusIndex: React.MutableRefObject<number | null>;
  tabIndex: number;
  onFocus: () => void;
}

interface Props extends RowProps, React.PropsWithChildren {
  of: Pick<Job, 'id' | 'state'>;
  noun: string;
  commands: { cancel: string; delete: string };
  marks: Record<`data-${string}`, string | undefined>;
  summary: React.ButtonHTMLAttributes<HTMLButtonElement>;
  actions: React.ReactNode;
}

export function Row(props: Props): React.ReactElement {
  const { of, noun, commands, run, removedFocusIndex, tabIndex, onFocus } = props;
  const row = useRef<HTMLLIElement>(null);
  useLayoutEffect(() => {
    const node = row.current!;
    return () => {
      if (node.contains(document.activeElement)) {
        removedFocusIndex.current = [...node.parentElement!.children].indexOf(node);
      }
    };
  }, [removedFocusIndex]);

  const live = isLive(of.state);
  const end = () => run(live ? commands.cancel : commands.delete, of.id);
  return (
    <li
      className="dtrain-row"
      {...props.marks}
      ref={row}
      onFocus={onFocus}
      onKeyDown={event => (event.key === 'Delete' || event.key === 'Backspace') && !event.repeat && end()}
    >
      <button className="dtrain-row-summary" tabIndex={tabIndex} {...props.summary}>
        {props.children}
      </button>
      <div className="dtrain-row-actions">
        {props.actions}
        <IconButton
          icon={live ? stopIcon : deleteIcon}
          label={`${live ? 'Cancel' : 'Delete'} ${noun}`}
          tabIndex={tabIndex}
          onClick={end}
        />
      </div>
    </li>
  );
}
