import type { IRenderMime } from '@jupyterlab/rendermime';
import { Button } from '@jupyterlab/ui-components';
import type { CommandRegistry } from '@lumino/commands';
import React, { useCallback, useEffect } from 'react';

import { type Api, ApiError, type Kind } from '../api';
import { JobCommand, Message, SweepCommand } from '../common';
import { usePolled } from '../polling';
import { type Bundle, type Card, readCard } from './bundle';
import { Drawing } from './drawing';

const KINDS = {
  jobs: { noun: 'Job', command: JobCommand, pause: 500 },
  sweeps: { noun: 'Sweep', command: SweepCommand, pause: 1000 },
};

export interface Services {
  api: Api;
  commands: CommandRegistry;
  sanitizer: IRenderMime.ISanitizer;
}

interface Props extends Services {
  /** What the notebook holds. The kernel updates it, until the page is reloaded or the kernel restarts. */
  saved: Card;
  save: (bundle: Bundle) => void;
}

export function JobCard({ saved, save, api, commands, sanitizer }: Props): React.ReactElement {
  const { id, kind, live, submittedAt } = saved;
  const { noun, command, pause } = KINDS[kind];
  const load = useCallback(
    async (signal: AbortSignal) => (id && live ? fetchCard(api, id, kind, submittedAt, signal) : null),
    [api, id, kind, live, submittedAt],
  );
  const { data, error } = usePolled(load, card => (card?.live ? pause : null));
  const served = live && data?.id === id ? data : null;

  useEffect(() => {
    if (served && !served.live) {
      save(served.bundle);
    }
  }, [served, save]);

  const action = (label: string, name: string) =>
    commands.hasCommand(name) && (
      <Button minimal small onClick={() => void commands.execute(name, { id })}>
        {label}
      </Button>
    );
  const shown = served && served.asOf > saved.asOf ? served : saved;
  return (
    <>
      {live && error && <Message kind="warning">This card is not being updated. {error.message}</Message>}
      {!shown.html && <Message kind="warning">This card is empty. Run its cell again.</Message>}
      <Drawing html={shown.html} sanitizer={sanitizer} />
      {id && (
        <div className="dtrain-card-actions" role="group" aria-label={`${noun} ${id}`}>
          {action('Open', command.open)}
          {served?.live && !error && action('Cancel', command.cancel)}
        </div>
      )}
    </>
  );
}

/** Fetches the card. The submit time must match too, or anyone with an id could copy a job's output. */
async function fetchCard(
  api: Api,
  id: string,
  kind: Kind,
  submittedAt: unknown,
  signal: AbortSignal,
): Promise<Card> {
  const card = readCard((await api.card(id, kind, signal)) as Bundle);
  if (card.submittedAt !== submittedAt) {
    throw new ApiError(404, `On this server, ${id} is another ${KINDS[kind].noun.toLowerCase()}.`);
  }
  return card;
}
