/** Keeping a view up to date, for only as long as someone can see it. */

import { ReactWidget } from '@jupyterlab/ui-components';
import type { Widget } from '@lumino/widgets';
import React, { createContext, useCallback, useContext, useEffect, useRef, useState } from 'react';

const LONGEST_BACK_OFF = 5000;

const Seen = createContext(true);

/** A widget in whose content `usePolled` rests while the widget is hidden or off screen, or the page is. */
export abstract class View extends ReactWidget {
  protected abstract content(): React.ReactNode;

  protected render(): React.ReactElement {
    return <Watched widget={this}>{this.content()}</Watched>;
  }

  protected onAfterShow(): void {
    this.update();
  }

  protected onAfterHide(): void {
    this.update();
  }
}

function Watched({ widget, children }: React.PropsWithChildren<{ widget: Widget }>): React.ReactElement {
  const { node } = widget;
  const [onScreen, setOnScreen] = useState(false);
  const [pageShown, setPageShown] = useState(!document.hidden);
  useEffect(() => {
    const observer = new IntersectionObserver(entries => setOnScreen(entries.at(-1)!.isIntersecting));
    const notePage = () => setPageShown(!document.hidden);
    observer.observe(node);
    document.addEventListener('visibilitychange', notePage);
    return () => {
      observer.disconnect();
      document.removeEventListener('visibilitychange', notePage);
    };
  }, [node]);
  return <Seen.Provider value={onScreen && pageShown && !isPutAway(widget)}>{children}</Seen.Provider>;
}

/** Lab has ways of hiding a tab in which it still counts as on screen. */
function isPutAway(widget: Widget | null): boolean {
  return widget !== null && (widget.isHidden || isPutAway(widget.parent));
}

export function useSeen(): boolean {
  return useContext(Seen);
}

export interface Polled<T> {
  /** The last answer. It outlasts an error, and a change of `load`, until the next one comes. */
  data?: T;
  /** Why the last try failed, if it did. */
  error?: Error;
  refresh: () => void;
}

/**
 * Call `load` again and again, one call at a time, and more slowly while it fails.
 *
 * @param load From `useCallback`. When it changes, the call under way is aborted and a new one made.
 * @param pause Milliseconds between calls. Null rests until a refresh, or until the view is seen anew.
 */
export function usePolled<T>(
  load: (signal: AbortSignal) => Promise<T>,
  pause: number | null | ((data: T) => number | null) = 1000,
): Polled<T> {
  const seen = useSeen();
  const [outcome, setOutcome] = useState<{ data?: T; error?: Error }>({});
  const [round, setRound] = useState(0);
  const latestPause = useRef(pause);
  useEffect(() => {
    latestPause.current = pause;
  });

  useEffect(() => {
    if (!seen) {
      return;
    }
    const stop = new AbortController();
    let timer: number | undefined;
    let failures = 0;

    async function step(): Promise<void> {
      let wait: number | null;
      try {
        const data = await load(stop.signal);
        stop.signal.throwIfAborted();
        setOutcome({ data });
        failures = 0;
        wait = typeof latestPause.current === 'function' ? latestPause.current(data) : latestPause.current;
      } catch (error) {
        if (stop.signal.aborted) {
          return;
        }
        setOutcome(({ data }) => ({ data, error: error as Error }));
        wait = Math.min(1000 * 2 ** failures++, LONGEST_BACK_OFF);
      }
      if (wait !== null) {
        timer = window.setTimeout(() => void step(), wait);
      }
    }

    void step();
    return () => {
      stop.abort();
      window.clearTimeout(timer);
    };
  }, [load, seen, round]);

  return { ...outcome, refresh: useCallback(() => setRound(count => count + 1), []) };
}
