import { caretLeftIcon, caretRightIcon } from '@jupyterlab/ui-components';
import React from 'react';

import { IconButton } from './buttons';

export const PAGE_SIZE = 50;

interface Props {
  offset: number;
  total: number;
  onTurn: (offset: number) => void;
}

export function Pager({ offset, total, onTurn }: Props): React.ReactElement | null {
  if (total <= PAGE_SIZE) {
    return null;
  }
  const end = Math.min(offset + PAGE_SIZE, total);
  const [first, last, all] = [offset + 1, end, total].map(count => count.toLocaleString('en-US'));
  return (
    <nav className="dtrain-pager" aria-label="Pages of jobs">
      <IconButton
        icon={caretLeftIcon}
        label="Newer jobs"
        disabled={offset === 0}
        onClick={() => onTurn(offset - PAGE_SIZE)}
      />
      <span className="dtrain-pager-range" role="status">
        {first}–{last} of {all}
      </span>
      <IconButton
        icon={caretRightIcon}
        label="Older jobs"
        disabled={end === total}
        onClick={() => onTurn(end)}
      />
    </nav>
  );
}
