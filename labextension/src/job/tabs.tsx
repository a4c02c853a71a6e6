import * as React from 'react';

import { type Polled, usePolled } from '../polling';

export interface Tab {
  name: string;
  count?: number;
  content: React.ReactNode;
}

const Open = React.createContext(true);

/** Works like `usePolled`, but also pauses while another tab is in front. */
export function useTabPolled<T>(...[load, pause]: Parameters<typeof usePolled<T>>): Polled<T> {
  const open = React.useContext(Open);
  return usePolled(open ? load : never, pause);
}

/** Calls `refresh` whenever `key` changes. */
export function useRefreshOn(key: string, refresh: () => void): void {
  const known = React.useRef(key);
  React.useEffect(() => {
    if (key !== known.current) {
      known.current = key;
      refresh();
    }
  }, [key, refresh]);
}

function never(): Promise<never> {
  return new Promise(() => undefined);
}

/** Renders tabs. Each is mounted when it is first opened, and then keeps its state. */
export function Tabs({ tabs, first }: { tabs: Tab[]; first: string }): JSX.Element {
  const id = React.useId();
  const [visited, setVisited] = React.useState([first]); // the latest comes first
  const current = visited.find(name => tabs.some(tab => tab.name === name)) ?? tabs[0].name;
  const open = (name: string) => setVisited([name, ...visited.filter(other => other !== name)]);

  const onKeyDown = (event: React.KeyboardEvent) => {
    const here = tabs.findIndex(tab => tab.name === current);
    const target = { ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: -1 }[event.key];
    if (target !== undefined) {
      const index = (target + tabs.length) % tabs.length;
      event.preventDefault();
      open(tabs[index].name);
      (event.currentTarget.children[index] as HTMLElement).focus();
    }
  };

  return (
    <>
      <div className="dtrain-job-tabs" role="tablist" aria-label="Parts of the job" onKeyDown={onKeyDown}>
        {tabs.map(({ name, count }) => (
          <button
            key={name}
            id={`${id}-${name}-tab`}
            type="button"
            role="tab"
            aria-selected={name === current}
            aria-controls={`${id}-${name}`}
            tabIndex={name === current ? 0 : -1}
            onClick={() => open(name)}
          >
            {name}
            {!!count && <span className="dtrain-job-muted"> {count.toLocaleString('en-US')}</span>}
          </button>
        ))}
      </div>
      {tabs.map(({ name, content }) => (
        <div
          key={name}
          id={`${id}-${name}`}
          className="dtrain-job-panel"
          role="tabpanel"
          aria-labelledby={`${id}-${name}-tab`}
          hidden={name !== current}
        >
          <Open.Provider value={name === current}>
            {(name === current || visited.includes(name)) && content}
          </Open.Provider>
        </div>
      ))}
    </>
  );
}

/** Wraps the part of a tab that scrolls, and lets the keyboard focus it. */
export function ScrollPane({ label, children }: React.PropsWithChildren<{ label: string }>): JSX.Element {
  return (
    <div className="dtrain-job-sheet" role="region" aria-label={label} tabIndex={0}>
      {children}
    </div>
  );
}
