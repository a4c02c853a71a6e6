/** Finds the jobs that have ended since the last poll. That takes one small request, unless many changed. */

import { Api, ApiError, Job, JobPage, Sweep } from '../api';
import { isLive } from '../common';

const FEW = 10;
const MOST = 500;

export interface Changes {
  counts: JobPage['counts'];
  /** A sweep stands for its trials, once the last of them has ended. */
  ended: (Job | Sweep)[];
}

export class Watcher {
  /** By the server's clock, as a job's times are. */
  private loadedAt?: number;
  private polledAt?: number;
  private live: string[] = [];
  private readonly announced = new Set<string>();

  constructor(private readonly api: Api) {}

  async poll(): Promise<Changes> {
    const pageAge = performance.now() / 1000;
    const { jobs: newest, total, counts, now } = await this.api.jobs({ limit: FEW });
    const loadedAt = (this.loadedAt ??= now - pageAge);
    const jobs = new Map(newest.map(job => [job.id, job]));
    const add = (more: Job[]) => more.forEach(job => jobs.set(job.id, job));

    if (total > FEW && seconds(newest.at(-1)?.submitted_at) > (this.polledAt ?? loadedAt)) {
      add((await this.api.jobs({ limit: MOST })).jobs);
    }
    if (liveAmong(jobs).length < (counts.pending ?? 0) + (counts.running ?? 0)) {
      add((await this.api.jobs({ state: 'pending,running', limit: MOST })).jobs);
    }
    const live = liveAmong(jobs);
    add(await withoutMissing(this.live.filter(id => !jobs.has(id)).map(id => this.api.job(id))));

    const fresh = [...jobs.values()].filter(
      job => !isLive(job.state) && seconds(job.ended_at) > loadedAt && !this.announced.has(job.id),
    );
    const sweepIds = new Set(fresh.flatMap(job => job.trial?.sweep ?? []));
    const sweeps = await withoutMissing([...sweepIds].map(id => this.api.sweep(id)));
    const ended = [
      ...fresh.filter(job => !job.trial),
      ...sweeps.filter(sweep => !isLive(sweep.state) && !this.announced.has(sweep.id)),
    ];
    [...fresh, ...ended].forEach(each => this.announced.add(each.id));
    this.live = live;
    this.polledAt = now;
    return { counts, ended };
  }
}

/** Awaits the requests, and drops those whose job or sweep has been deleted or damaged. */
async function withoutMissing<T>(requests: Promise<T>[]): Promise<T[]> {
  const nothingIfGone = (error: unknown): T[] => {
    if (error instanceof ApiError && [404, 409].includes(error.status)) {
      return [];
    }
    throw error;
  };
  return (await Promise.all(requests.map(request => request.then(each => [each], nothingIfGone)))).flat();
}

function liveAmong(jobs: Map<string, Job>): string[] {
  return [...jobs.values()].filter(job => isLive(job.state)).map(job => job.id);
}

function seconds(moment?: string | null): number {
  return moment ? Date.parse(moment) / 1000 : 0;
}
