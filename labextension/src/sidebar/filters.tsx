import { HTMLSelect, InputGroup, searchIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { JobPage, State } from '../api';

const STATES: State[] = ['pending', 'running', 'succeeded', 'failed', 'cancelled', 'damaged'];

export interface Filter {
  search: string;
  state: string;
  backend: string;
}

export const NO_FILTER: Filter = { search: '', state: '', backend: '' };

interface Props extends Pick<JobPage, 'counts' | 'backends'> {
  filter: Filter;
  onChange: (filter: Filter) => void;
  onArrowDown: () => void;
}

export function Filters({ filter, counts, backends, onChange, onArrowDown }: Props): React.ReactElement {
  // The chosen filter stays listed after its last job has gone, so that the user can see and clear it.
  const states = STATES.filter(state => counts[state] || state === filter.state).map(state => ({
    value: state,
    label: `${state[0].toUpperCase()}${state.slice(1)} (${(counts[state] ?? 0).toLocaleString('en-US')})`,
  }));
  const backendOptions = [...new Set([...backends, filter.backend])].filter(Boolean);
  return (
    <div className="dtrain-filters" role="search">
      <InputGroup
        type="text"
        role="searchbox"
        placeholder="Search jobs"
        aria-label="Search jobs"
        spellCheck={false}
        rightIcon={searchIcon}
        value={filter.search}
        onChange={event => onChange({ ...filter, search: event.target.value })}
        onKeyDown={event => {
          if (event.key === 'ArrowDown') {
            event.preventDefault();
            onArrowDown();
          } else if (event.key === 'Escape') {
            onChange({ ...filter, search: '' });
          }
        }}
      />
      <HTMLSelect
        aria-label="State"
        options={[{ value: '', label: 'All states' }, ...states]}
        value={filter.state}
        onChange={event => onChange({ ...filter, state: event.target.value })}
      />
      <HTMLSelect
        aria-label="Backend"
        options={[{ value: '', label: 'All backends' }, ...backendOptions]}
        value={filter.backend}
        onChange={event => onChange({ ...filter, backend: event.target.value })}
      />
    </div>
  );
}
