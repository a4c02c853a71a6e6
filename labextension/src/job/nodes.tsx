import * as React from 'react';

import type { JobDetail, NodeUsage } from '../api';
import { formatNumber, formatSize, isLive, StateBadge } from '../common';
import { Empty } from './controls';
import { ScrollPane } from './tabs';

interface Reading {
  share: number;
  text: string;
}

const GAUGES: Record<string, (node: NodeUsage) => Reading | null> = {
  CPU: ({ cpu, cores }) => ({ share: cpu / cores, text: `${cpu.toFixed(1)} of ${formatNumber(cores)}` }),
  Memory: node => fill(node.memory, node.memory_limit),
  GPU: ({ gpu_load: share, gpus }) =>
    share === null ? null : { share, text: `${gpus > 1 ? `${gpus} × ` : ''}${Math.round(share * 100)}%` },
  'GPU memory': node => (node.gpu_memory === null ? null : fill(node.gpu_memory, node.gpu_memory_limit)),
};

export function Nodes({ job }: { job: JobDetail }): JSX.Element {
  if (!job.nodes.length) {
    return <Empty>No node is known yet.</Empty>;
  }
  const usage = new Map(job.usage.nodes.map(each => [each.node, each]));
  const gauges = Object.entries(GAUGES).filter(([, read]) => job.usage.nodes.some(read));
  const ranks = job.nodes.map((): JobDetail['ranks'] => []);
  job.ranks.forEach(rank => ranks[rank.node]?.push(rank));
  return (
    <ScrollPane label="Nodes and ranks">
      <table className="dtrain-job-table">
        {gauges.length > 0 && !isLive(job.state) && <caption>Mean loads, and the peaks of memory.</caption>}
        <thead>
          <tr>
            <th>Node</th>
            <th>Role</th>
            <th>Procs</th>
            {gauges.map(([name]) => (
              <th key={name} className="dtrain-job-gauge">
                {name}
              </th>
            ))}
            <th className="dtrain-job-wide">Ranks</th>
          </tr>
        </thead>
        <tbody>
          {job.nodes.map(({ node, role, procs }) => (
            <tr key={node}>
              <th scope="row">{node}</th>
              <td>{role}</td>
              <td>{procs}</td>
              {gauges.map(([name, read]) => (
                <Gauge key={name} reading={usage.has(node) ? read(usage.get(node)!) : null} />
              ))}
              <td>
                <ul className="dtrain-job-ranks">
                  {ranks[node].map(({ rank, state }) => (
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
    </ScrollPane>
  );
}

function Gauge({ reading }: { reading: Reading | null }): JSX.Element {
  return (
    <td className="dtrain-job-gauge">
      {reading?.text}
      {reading && Number.isFinite(reading.share) && (
        <div className="dtrain-job-bar">
          <div style={{ width: `${Math.min(100, reading.share * 100)}%` }} />
        </div>
      )}
    </td>
  );
}

function fill(used: number, limit: number | null): Reading {
  return limit
    ? { share: used / limit, text: `${formatSize(used)} of ${formatSize(limit)}` }
    : { share: NaN, text: formatSize(used) };
}
