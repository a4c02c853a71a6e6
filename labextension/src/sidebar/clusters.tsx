/** Renders the sidebar's section of long-lived clusters. */

import { stopIcon } from '@jupyterlab/ui-components';
import React, { useCallback, useState } from 'react';

import type { Api, Cluster } from '../api';
import { Message, StateBadge } from '../common';
import { usePolled } from '../polling';
import { IconButton, IconLink } from './buttons';
import { confirm, tell } from './dialogs';

const PAUSE = 5000;

export function Clusters({ api }: { api: Api }): React.ReactElement {
  const load = useCallback((signal: AbortSignal) => api.clusters(signal), [api]);
  const { data, error, refresh } = usePolled(load, PAUSE);
  return (
    <div className="dtrain-section-body">
      {error && <Message kind="warning">{error.message}</Message>}
      {!data && !error && <p className="dtrain-section-note">Looking for clusters…</p>}
      {data?.clusters.length === 0 && data.problems.length === 0 && (
        <p className="dtrain-section-note">
          No clusters. <code>%dtrain cluster up</code> starts one, which then serves many jobs.
        </p>
      )}
      <ul className="dtrain-rows" aria-label="Clusters">
        {data?.clusters.map(cluster => (
          <ClusterRow key={`${cluster.place}/${cluster.name}`} api={api} cluster={cluster} onDown={refresh} />
        ))}
      </ul>
      {data?.problems.map(({ place, backend, message }) => (
        <Message key={place} kind="warning">
          {backend}: {message}
        </Message>
      ))}
    </div>
  );
}

interface RowProps {
  api: Api;
  cluster: Cluster;
  onDown: () => void;
}

function ClusterRow({ api, cluster, onDown }: RowProps): React.ReactElement {
  const { name, backend, where, shape, activity } = cluster;
  const [stopping, setStopping] = useState(false);

  async function bringDown(): Promise<void> {
    const title = 'Bring Down Cluster';
    const body = `Bring down ${name} on ${backend}${where && ` (${where})`}? Any jobs on it end with it.`;
    if (!(await confirm({ title, body, yes: 'Bring Down', no: 'Keep' }))) {
      return;
    }
    setStopping(true);
    try {
      await api.clusterDown(cluster.place, name);
    } catch (error) {
      void tell(title, (error as Error).message);
    }
    setStopping(false);
    onDown();
  }

  return (
    <li className="dtrain-row">
      <div className="dtrain-row-summary" title={[name, activity].filter(Boolean).join('\n')}>
        <span className="dtrain-row-name">{name}</span>
        <span className="dtrain-row-status">
          <StateBadge state={stopping ? 'stopping' : cluster.state} />
        </span>
        <span className="dtrain-row-facts">{[backend, where, shape].filter(Boolean).join(' · ')}</span>
        {activity && <span className="dtrain-row-remark">{activity}</span>}
        {!cluster.ours && <span className="dtrain-row-remark">Not made by jupyter-dtrain</span>}
      </div>
      <div className="dtrain-row-actions">
        <IconLink href={cluster.link} label={`Open the dashboard of ${name}`} />
        {cluster.ours && (
          <IconButton
            icon={stopIcon}
            label={`Bring down ${name}`}
            disabled={stopping}
            onClick={() => void bringDown()}
          />
        )}
      </div>
    </li>
  );
}
