/** Keeps a view up to date, but only while someone can see it. */

import { ReactWidget } from '@jupyterlab/ui-components';
import type { Widget } from '@lumino/widgets';
import React, { createContext, useCallback, useContext, useEffect, useRef, useState } from 'react';

const LONGEST_BACK_OFF = 5000;

const Visible = createContext(true);

/** Pauses `usePolled` in its content while the widget is hidden or off screen, or the page is hidden. */
export abstract class View extends ReactWidget {
  protected abstract content(): React.ReactNode;

  protected render(): React.ReactElement {
    return <VisibilityProvider widget={this}>{this.content()}</VisibilityProvider>;
  }

  protected onAfterShow(): void {
    this.update();
  }

  protected onAfterHide(): void {
    this.update();
  }
}

function VisibilityProvider({
  widget,
  children,
}: React.PropsWithChildren<{ widget: Widget }>): React.ReactElement {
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
  return <Visible.Provider value={onScreen && pageShown && !isHidden(widget)}>{children}</Visible.Provider>;
}

/** Returns whether the widget or a parent is hidden. Lab can hide a tab that still counts as on screen. */
function isHidden(widget: Widget | null): boolean {
  return widget !== null && (widget.isHidden || isHidden(widget.parent));
}

export function useVisible(): boolean {
  return useContext(Visible);
}

export interface Polled<T> {
  /** The last answer. It outlasts an error, and a change of `load`, until the next one comes. */
  data?: T;
  /** Why the last try failed, if it did. */
  error?: Error;
  refresh: () => void;
}

/**
 * Calls `load` repeatedly, one call at a time, and more slowly while it fails.
 *
 * @param load From `useCallback`. When it changes, the call under way is aborted and a new one made.
 * @param pause Milliseconds between calls. Null stops until a refresh, or until the view is shown again.
 */
export function usePolled<T>(
  load: (signal: AbortSignal) => Promise<T>,
  pause: number | null | ((data: T) => number | null) = 1000,
): Polled<T> {
  const visible = useVisible();
  const [outcome, setOutcome] = useState<{ data?: T; error?: Error }>({});
  const [round, setRound] = useState(0);
  const latestPause = useRef(pause);
  useEffect(() => {
    latestPause.current = pause;
  });

  useEffect(() => {
    if (!visible) {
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
  }, [load, visible, round]);

  return { ...outcome, refresh: useCallback(() => setRound(count => count + 1), []) };
}
