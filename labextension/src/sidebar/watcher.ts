/** Finds the jobs that have ended since it last looked. That is one small request, unless much is going on. */

import { Api, ApiError, Job, JobPage } from '../api';
import { isLive } from '../common';

const FEW = 10;
const MOST = 500;

export interface News {
  counts: JobPage['counts'];
  ended: Job[];
}

export class Watcher {
  /** By the server's clock, as a job's times are. */
  private loadedAt?: number;
  private lookedAt?: number;
  private live: string[] = [];
  private readonly announced = new Set<string>();

  constructor(private readonly api: Api) {}

  async look(): Promise<News> {
    const pageAge = performance.now() / 1000;
    const { jobs: newest, total, counts, now } = await this.api.jobs({ limit: FEW });
    const loadedAt = (this.loadedAt ??= now - pageAge);
    const jobs = new Map(newest.map(job => [job.id, job]));
    const add = (more: Job[]) => more.forEach(job => jobs.set(job.id, job));

    if (total > FEW && seconds(newest.at(-1)?.submitted_at) > (this.lookedAt ?? loadedAt)) {
      add((await this.api.jobs({ limit: MOST })).jobs);
    }
    if (liveAmong(jobs).length < (counts.pending ?? 0) + (counts.running ?? 0)) {
      add((await this.api.jobs({ state: 'pending,running', limit: MOST })).jobs);
    }
    const live = liveAmong(jobs);
    add((await Promise.all(this.live.filter(id => !jobs.has(id)).map(id => this.find(id)))).flat());

    const ended = [...jobs.values()].filter(
      job => !isLive(job.state) && seconds(job.ended_at) > loadedAt && !this.announced.has(job.id),
    );
    ended.forEach(job => this.announced.add(job.id));
    this.live = live;
    this.lookedAt = now;
    return { counts, ended };
  }

  /** Nothing, if it has been deleted or damaged. */
  private async find(id: string): Promise<Job[]> {
    try {
      return [await this.api.job(id)];
    } catch (error) {
      if (error instanceof ApiError && [404, 409].includes(error.status)) {
        return [];
      }
      throw error;
    }
  }
}

function liveAmong(jobs: Map<string, Job>): string[] {
  return [...jobs.values()].filter(job => isLive(job.state)).map(job => job.id);
}

function seconds(moment?: string | null): number {
  return moment ? Date.parse(moment) / 1000 : 0;
}
