import * as React from 'react';

import { ApiError, type Job } from '../api';
import { isLive } from '../common';
import { type Polled, usePolled } from '../polling';

const LIVE_PAUSE = 1000;
const ENDED_PAUSE = 2000; // it may yet be deleted
const [GONE, DAMAGED] = [404, 409];

/** The job or sweep that a page is about, kept up to date. */
export function useSubject<T extends Pick<Job, 'name' | 'state'>>(
  id: string,
  load: (signal: AbortSignal) => Promise<T>,
  onName: (name: string) => void,
): Polled<T> & { damaged: boolean } {
  const { data, error, refresh } = usePolled(load, ({ state }) => (isLive(state) ? LIVE_PAUSE : ENDED_PAUSE));
  const name = data?.name || id;
  React.useEffect(() => onName(name), [name, onName]);

  // What was last seen stays up while the server is away, but not once the server says that it is no more.
  const status = error instanceof ApiError ? error.status : 0;
  const damaged = status === DAMAGED;
  return { data: status === GONE || damaged ? undefined : data, error, refresh, damaged };
}
