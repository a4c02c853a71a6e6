import React from 'react';

// Each state has a shape as well as a colour, for those who can't tell the colours apart.
const MARKS = new Map([
  ['pending', '○'],
  ['starting', '○'],
  ['running', '●'],
  ['ready', '●'],
  ['succeeded', '✓'],
  ['failed', '✗'],
  ['damaged', '▲'],
]);

export function isLive(state: string): boolean {
  return state === 'pending' || state === 'running';
}

/** Shows the state of a job, a rank or a cluster, as a shape and a word. */
export function StateBadge({ state }: { state: string }): React.ReactElement {
  return (
    <span className="dtrain-state" data-state={state}>
      <span className="dtrain-state-mark" aria-hidden>
        {MARKS.get(state) ?? '■'}
      </span>
      {state.charAt(0).toUpperCase() + state.slice(1)}
    </span>
  );
}
