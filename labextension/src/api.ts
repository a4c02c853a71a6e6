/** Calls the server extension. docs/reference/rest-api.md describes each route. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

export type State = 'pending' | 'running' | 'succeeded' | 'failed' | 'cancelled' | 'damaged';

export type Kind = 'jobs' | 'sweeps';

export interface Job {
  id: string;
  name: string;
  state: State;
  activity: string;
  backend: string;
  link: string | null;
  framework: string;
  shape: string;
  /** In ISO 8601. Null only for a damaged job. */
  submitted_at: string | null;
  started_at: string | null;
  ended_at: string | null;
  metrics: Record<string, number>;
  error: string | null;
  notebook: string | null;
  cell_id: string | null;
  attempt: number;
  retries: number;
  trial: { sweep: string; name: string; number: number; values: Record<string, string> } | null;
}

export type Counts = Partial<Record<State, number>>;

/** Represents all of a sweep's trials in a grouped list. */
export interface SweepRow {
  id: string;
  name: string;
  state: State;
  backend: string;
  submitted_at: string;
  counts: Counts;
  /** How many of its trials pass the search and the filters. */
  matching: number;
}

export interface Sweep extends Pick<SweepRow, 'id' | 'name' | 'state' | 'counts'> {
  node_hours: number;
  gpu_hours: number;
  trials: Job[];
}

export interface NodeUsage {
  node: number;
  cpu: number;
  cores: number;
  memory: number;
  memory_limit: number;
  gpus: number;
  gpu_load: number | null;
  gpu_memory: number | null;
  gpu_memory_limit: number | null;
}

export interface Stacks {
  taken_at: string;
  reason: 'asked' | 'stalled' | 'timeout';
  headline: string;
  groups: { who: string; where: string; frames: string; odd: boolean }[];
}

export interface JobDetail extends Job {
  /** In seconds, for all attempts together. */
  timeout: number | null;
  deadline: string | null;
  ranks: { rank: number; node: number; role: string; state: string }[];
  nodes: { node: number; role: string; procs: number }[];
  pull: string[];
  kept: string[];
  splits: { name: string; is_training: boolean; shares: [number, number][]; reason: string; text: string }[];
  notes: string[];
  warnings: string[];
  log_lines: number;
  artifact_count: number;
  receipt: string[];
  failure: { summary: string; traceback: string; hint: string } | null;
  attempts: { ended_at: string; cause: string; resumed_from: string }[];
  stacks: Stacks | null;
  usage: { nodes: NodeUsage[]; node_hours: number; gpu_hours: number; hints: string[] };
}

export type JobQuery = {
  search?: string;
  state?: string;
  backend?: string;
  sweep?: string;
  offset?: number;
  limit?: number;
};

export interface JobPage<Row = Job> {
  jobs: Row[];
  total: number;
  counts: Counts;
  backends: string[];
  /** The server's clock, in seconds. */
  now: number;
}

export type LogQuery = { before?: string; after?: string; rank?: number; search?: string };

export interface LogPage {
  pieces: { source: string; text: string }[];
  before: string | null;
  after: string;
  more: boolean;
}

export interface Curve {
  name: string;
  steps: number[];
  values: (number | null)[];
  /** The steps at which a later attempt took over. */
  restarts: number[];
}

export interface CodeFile {
  path: string;
  label: string;
  text: string;
  truncated: boolean;
}

export interface Artifact {
  path: string;
  size: number;
}

export interface Cluster {
  place: string;
  /** The options that distinguish its endpoint from the backend's others. */
  where: string;
  backend: string;
  name: string;
  state: string;
  shape: string;
  activity: string;
  link: string | null;
  ours: boolean;
}

export interface Clusters {
  clusters: Cluster[];
  problems: { place: string; backend: string; message: string }[];
}

/** Carries a message for the user. The status is 0 when the server gave no answer. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

type Query = Record<string, string | number | undefined>;

const UNREACHABLE = "The Jupyter server can't be reached. Jobs go on without it.";

export class Api {
  constructor(private readonly settings: ServerConnection.ISettings) {}

  jobs(query: JobQuery = {}, signal?: AbortSignal): Promise<JobPage> {
    return this.get(['jobs'], query, signal);
  }

  groupedJobs(query: JobQuery, signal?: AbortSignal): Promise<JobPage<Job | SweepRow>> {
    return this.get(['jobs'], { ...query, group: 'sweeps' }, signal);
  }

  sweep(id: string, signal?: AbortSignal): Promise<Sweep> {
    return this.get(['sweeps', id], {}, signal);
  }

  job(id: string, signal?: AbortSignal): Promise<JobDetail> {
    return this.get(['jobs', id], {}, signal);
  }

  async cancel(id: string, kind: Kind = 'jobs'): Promise<void> {
    await this.request([kind, id, 'cancel'], {}, { method: 'POST' });
  }

  async delete(id: string, kind: Kind = 'jobs'): Promise<void> {
    await this.request([kind, id], {}, { method: 'DELETE' });
  }

  card(id: string, kind: Kind, signal?: AbortSignal): Promise<Record<string, unknown>> {
    return this.get([kind, id, 'card'], {}, signal);
  }

  async takeStacks(id: string): Promise<Stacks> {
    const response = await this.request(['jobs', id, 'stacks'], {}, { method: 'POST' });
    return (await response.json().catch(unreachable)) as Stacks;
  }

  logs(id: string, query: LogQuery = {}, signal?: AbortSignal): Promise<LogPage> {
    return this.get(['jobs', id, 'logs'], query, signal);
  }

  curves(id: string, signal?: AbortSignal): Promise<{ curves: Curve[]; complete: boolean }> {
    return this.get(['jobs', id, 'curves'], {}, signal);
  }

  code(id: string, signal?: AbortSignal): Promise<{ files: CodeFile[] }> {
    return this.get(['jobs', id, 'code'], {}, signal);
  }

  artifacts(
    id: string,
    query: { offset?: number; limit?: number } = {},
    signal?: AbortSignal,
  ): Promise<{ artifacts: Artifact[]; total: number }> {
    return this.get(['jobs', id, 'artifacts'], query, signal);
  }

  /** Returns a URL with the XSRF token, since a link can't send headers and JupyterHub checks a GET too. */
  artifactUrl(id: string, path: string): string {
    const _xsrf = /(?:^|; )_xsrf=([^;]*)/.exec(document.cookie)?.[1];
    return this.url(['jobs', id, 'artifacts', ...path.split('/')], { _xsrf });
  }

  clusters(signal?: AbortSignal): Promise<Clusters> {
    return this.get(['clusters'], {}, signal);
  }

  async clusterDown(place: string, name: string): Promise<void> {
    await this.request(['clusters', place, name], {}, { method: 'DELETE' });
  }

  private async get<T>(path: string[], query: Query, signal?: AbortSignal): Promise<T> {
    const response = await this.request(path, query, { signal });
    return (await response.json().catch(unreachable)) as T;
  }

  private async request(path: string[], query: Query, init: RequestInit): Promise<Response> {
    const url = this.url(path, query);
    const response = await ServerConnection.makeRequest(url, init, this.settings).catch(unreachable);
    if (!response.ok) {
      throw new ApiError(response.status, await explain(response));
    }
    return response;
  }

  private url(path: string[], query: Query): string {
    // Escaping does not change an empty part, `.` or `..`, which would lead to another route.
    if (path.some(part => /^\.{0,2}$/.test(part))) {
      throw new ApiError(404, `There is no ${path.join('/')}.`);
    }
    const given = Object.entries(query).filter(([, value]) => value !== undefined);
    const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
    const root = URLExt.join(this.settings.baseUrl, 'dtrain/api');
    return `${root}/${path.map(escaped).join('/')}${search && '?'}${search}`;
  }
}

/** Escapes part of a path. Python sends a name's non-UTF-8 bytes as lone surrogates, so those are restored. */
function escaped(part: string): string {
  return part.replace(/([\udc80-\udcff])|[^\udc80-\udcff]+/gu, (run, half?: string) =>
    half ? `%${(half.charCodeAt(0) - 0xdc00).toString(16)}` : encodeURIComponent(run),
  );
}

function unreachable(): never {
  throw new ApiError(0, UNREACHABLE);
}

async function explain(response: Response): Promise<string> {
  const { status } = response;
  const body = (await response.json().catch(() => null)) as { message?: unknown } | null;
  if (status === 401 || status === 403) {
    return 'The Jupyter server refused this. Reload the page to log in again.';
  }
  if (typeof body?.message === 'string' && body.message) {
    return body.message;
  }
  if (status === 404) {
    return 'The server extension is off. Run `jupyter server extension enable jupyter_dtrain`, and restart Jupyter.';
  }
  // From a proxy, such as JupyterHub's, whose server has gone.
  return [424, 502, 503, 504].includes(status) ? UNREACHABLE : `The Jupyter server failed with ${status}.`;
}
