/** Formats times and numbers in the same way as the card. */

import type { Counts, Job, JobDetail, Sweep } from '../api';

const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];

/** Formats a duration in its two largest units, such as `42s`, `3m 07s` or `2d 4h`. */
export function formatDuration(seconds: number): string {
  if (seconds < 9.95) {
    return `${Math.max(0, seconds).toFixed(1)}s`;
  }
  const whole = Math.round(seconds);
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  const padded = (count: number) => String(count).padStart(2, '0');
  if (days) {
    return `${days}d ${hours}h`;
  }
  if (hours) {
    return `${hours}h ${padded(minutes)}m`;
  }
  return minutes ? `${minutes}m ${padded(whole % 60)}s` : `${whole}s`;
}

/** Formats how long the job has run or, until it starts, how long it has waited. */
export function formatElapsed(job: Job): string {
  const start = job.started_at ?? job.submitted_at;
  if (!start) {
    return '';
  }
  const seconds = ((job.ended_at ? Date.parse(job.ended_at) : Date.now()) - Date.parse(start)) / 1000;
  return job.ended_at || seconds > 10 ? formatDuration(seconds) : `${Math.max(0, Math.floor(seconds))}s`;
}

/** Says when a live job will be stopped or, until a node is up, how long it may run. */
export function formatTimeLimit({ timeout, deadline, ended_at }: JobDetail): string {
  if (ended_at || !timeout) {
    return '';
  }
  return deadline
    ? `times out in ${formatDuration((Date.parse(deadline) - Date.now()) / 1000)}`
    : `may run for ${formatDuration(timeout)}`;
}

/** Formats how long ago a time was, in one unit, such as `just now` or `5m ago`. */
export function formatAge(moment: string | null): string {
  if (!moment) {
    return '';
  }
  const seconds = (Date.now() - Date.parse(moment)) / 1000;
  return seconds < 60 ? 'just now' : `${formatDuration(seconds).split(' ')[0]} ago`;
}

export function formatNumber(value: number): string {
  const size = Math.abs(value);
  if (size >= 1000 && size < 1e9) {
    return Math.round(value).toLocaleString('en-US');
  }
  const rounded = Number(value.toPrecision(4));
  return size >= 1e9 || (size > 0 && size < 1e-4) ? rounded.toExponential() : String(rounded);
}

export function formatSize(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${UNITS[power]}`;
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString('en-US')} ${noun}${count === 1 ? '' : 's'}`;
}

/** Formats counts by state, such as `1 failed, 3 succeeded`. */
export function tally(counts: Counts): string {
  const states = Object.entries(counts).sort();
  return states.map(([state, count]) => `${count.toLocaleString('en-US')} ${state}`).join(', ');
}

/** Formats a trial's values, such as `lr=0.01 width=64`. */
export function formatSwept({ trial }: Job): string {
  return Object.entries(trial?.values ?? {})
    .map(pair => pair.join('='))
    .join(' ');
}

export function formatAttempt({ attempt, retries }: Job): string {
  return attempt > 1 ? `attempt ${attempt} of ${retries + 1}` : '';
}

export function formatHours({ node_hours, gpu_hours }: Pick<Sweep, 'node_hours' | 'gpu_hours'>): string[] {
  return Object.entries({ 'node-hours': node_hours, 'GPU-hours': gpu_hours })
    .filter(([, hours]) => hours > 0)
    .map(
      ([unit, hours]) => `${hours < 0.01 ? 'under 0.01' : formatNumber(Number(hours.toFixed(2)))} ${unit}`,
    );
}
