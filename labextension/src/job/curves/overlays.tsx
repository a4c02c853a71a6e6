/** Draws the curves of several jobs, with one chart for each metric. */

import * as React from 'react';

import type { Api, Curve } from '../../api';
import { Chart, type Trace } from './chart';
import { PENS } from './plot';

export interface Overlay {
  pen: number;
  id: string;
  label: string;
}

interface Drawn {
  pen: number;
  label: string;
  curves: Curve[];
  complete?: boolean;
  problem?: string;
}

/** Reads a job's curves. It never throws, so that one deleted job does not hide the others. */
export async function read(api: Api, overlay: Overlay, signal: AbortSignal): Promise<Drawn> {
  try {
    const { curves, complete } = await api.curves(overlay.id, signal);
    return {
      ...overlay,
      curves,
      complete,
      problem: complete && !curves.length ? 'It has no metrics.' : undefined,
    };
  } catch (error) {
    return { ...overlay, curves: [], problem: (error as Error).message };
  }
}

export function byMetric(jobs: Drawn[]): [string, Trace[]][] {
  const charts = new Map<string, Trace[]>();
  for (const { pen, label, curves } of jobs) {
    for (const curve of curves.filter(curve => curve.steps.length)) {
      charts.set(curve.name, [...(charts.get(curve.name) ?? []), { pen, label, curve }]);
    }
  }
  return [...charts];
}

/** Returns the first pen that is not in use, or -1. */
export function freePen(taken: { pen: number }[]): number {
  return Array.from({ length: PENS }).findIndex((_, pen) => taken.every(each => each.pen !== pen));
}

export function Charts({ charts }: { charts: [string, Trace[]][] }): JSX.Element {
  return (
    <div className="dtrain-charts">
      {charts.map(([name, traces]) => (
        <Chart key={name} name={name} traces={traces} />
      ))}
    </div>
  );
}
