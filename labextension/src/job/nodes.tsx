import * as React from 'react';

import type { JobDetail } from '../api';
import { StateBadge } from '../common';
import { Empty } from './controls';
import { Sheet } from './tabs';

export function Nodes({ job }: { job: JobDetail }): JSX.Element {
  if (!job.nodes.length) {
    return <Empty>No node is known yet.</Empty>;
  }
  return (
    <Sheet label="Nodes and ranks">
      <table className="dtrain-job-table">
        <thead>
          <tr>
            <th>Node</th>
            <th>Role</th>
            <th>Procs</th>
            <th className="dtrain-job-wide">Ranks</th>
          </tr>
        </thead>
        <tbody>
          {job.nodes.map(({ node, role, procs }) => (
            <tr key={node}>
              <th scope="row">{node}</th>
              <td>{role}</td>
              <td>{procs}</td>
              <td>
                <ul className="dtrain-job-ranks">
                  {job.ranks
                    .filter(rank => rank.node === node)
                    .map(({ rank, state }) => (
                      <li key={rank}>
                        <span className="dtrain-job-muted">rank {rank}</span> <StateBadge state={state} />
                      </li>
                    ))}
                </ul>
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </Sheet>
  );
}
