/** Reads a card that a notebook has saved. Anyone may have written the notebook, so every field is checked. */

import type { ReadonlyPartialJSONObject } from '@lumino/coreutils';

import type { Kind } from '../api';
import { isLive } from '../common';

export const MIME_TYPE = 'application/vnd.dtrain.job+json';

export type Bundle = ReadonlyPartialJSONObject;

export interface Card {
  bundle: Bundle;
  html: string;
  /** Null if the saved id is not a valid job id. */
  id: string | null;
  kind: Kind;
  live: boolean;
  submittedAt: unknown;
  asOf: number;
}

export function readCard(bundle: Bundle): Card {
  const { id, snapshot } = fields(bundle[MIME_TYPE]);
  const { state, submitted_at, as_of, trials } = fields(snapshot);
  return {
    bundle,
    html: [bundle['text/html']]
      .flat()
      .filter(part => typeof part === 'string')
      .join(''),
    id: typeof id === 'string' && /^[a-z0-9]{1,64}$/.test(id) ? id : null,
    kind: trials === undefined ? 'jobs' : 'sweeps',
    live: typeof state === 'string' && isLive(state),
    submittedAt: submitted_at,
    asOf: typeof as_of === 'number' ? as_of : 0,
  };
}

function fields(value: unknown): Record<string, unknown> {
  return typeof value === 'object' && value !== null ? (value as Record<string, unknown>) : {};
}
