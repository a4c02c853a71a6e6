import * as React from 'react';

import { ApiError, type Job } from '../api';
import { isLive } from '../common';
import { type Polled, usePolled } from '../polling';

const LIVE_PAUSE = 1000;
const ENDED_PAUSE = 2000; // it may yet be deleted
const [GONE, DAMAGED] = [404, 409];

/** Polls the job or sweep that a page is about. */
export function useSubject<T extends Pick<Job, 'name' | 'state'>>(
  id: string,
  load: (signal: AbortSignal) => Promise<T>,
  onName: (name: string) => void,
): Polled<T> & { damaged: boolean } {
  const { data, error, refresh } = usePolled(load, ({ state }) => (isLive(state) ? LIVE_PAUSE : ENDED_PAUSE));
  const name = data?.name || id;
  React.useEffect(() => onName(name), [name, onName]);

  // Keep the last data while the server is unreachable, but not once it reports the job gone or damaged.
  const status = error instanceof ApiError ? error.status : 0;
  const damaged = status === DAMAGED;
  return { data: status === GONE || damaged ? undefined : data, error, refresh, damaged };
}
