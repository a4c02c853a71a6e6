/** Shows the count of live jobs in the status bar, and notifies when one ends. One poll serves both. */

import type { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { Notification } from '@jupyterlab/apputils';
import { IStatusBar } from '@jupyterlab/statusbar';
import { ReactWidget } from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';
import React from 'react';

import { Api, Counts, Job, JobPage, Sweep } from '../api';
import { counted, JobCommand, SweepCommand, tally } from '../common';
import { jobsIcon } from '../common/icon';
import { SHOW_JOBS } from './panel';
import { Watcher } from './watcher';

const FREQUENCY = { interval: 3000, backoff: true, max: 10_000 };
const MOST_NOTIFICATIONS = 3;
const SHOWN_FOR = 8000;

class Count extends ReactWidget {
  private text = '';

  constructor(private readonly onClick: () => void) {
    super();
    this.addClass('jp-mod-highlighted');
    this.addClass('dtrain-status-item');
  }

  display({ running = 0, pending = 0 }: JobPage['counts']): void {
    const parts = [running && `${running} running`, pending && `${pending} pending`];
    this.text = parts.filter(Boolean).join(', ');
    this.update();
  }

  protected render(): React.ReactElement | null {
    return this.text ? (
      <button className="dtrain-status" title={`Training jobs: ${this.text}`} onClick={this.onClick}>
        <jobsIcon.react tag="span" />
        {this.text}
      </button>
    ) : null;
  }
}

export const statusPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-dtrain:status',
  description: 'Counts running jobs in the status bar, and says when one ends.',
  autoStart: true,
  optional: [IStatusBar],
  activate(app: JupyterFrontEnd, statusBar: IStatusBar | null) {
    const watcher = new Watcher(new Api(app.serviceManager.serverSettings));
    const count = new Count(() => void app.commands.execute(SHOW_JOBS));
    statusBar?.registerStatusItem(statusPlugin.id, { item: count, align: 'left', rank: 10 });

    const poll = new Poll({
      name: statusPlugin.id,
      frequency: FREQUENCY,
      standby: () => document.hidden,
      factory: async () => {
        try {
          const { counts, ended } = await watcher.poll();
          count.display(counts);
          announce(app, ended);
        } catch (error) {
          count.display({});
          throw error;
        }
      },
    });
    document.addEventListener('visibilitychange', () => void poll.refresh());
  },
};

function announce(app: JupyterFrontEnd, ended: (Job | Sweep)[]): void {
  function notify(message: string, jobs: (Job | Sweep)[], label: string, command: string, args = {}): void {
    const failed = jobs.some(job => job.state === 'failed');
    const succeeded = jobs.every(job => job.state === 'succeeded');
    Notification.emit(message, failed ? 'error' : succeeded ? 'success' : 'info', {
      autoClose: failed ? false : SHOWN_FOR,
      actions: [{ label, callback: () => void app.commands.execute(command, args) }],
    });
  }

  if (ended.length > MOST_NOTIFICATIONS) {
    const jobs = ended.flatMap(each => ('trials' in each ? each.trials : [each]));
    notify(`${counted(jobs.length, 'job')} ended: ${tally(countsOf(jobs))}.`, jobs, 'Show Jobs', SHOW_JOBS);
    return;
  }
  for (const each of ended) {
    const [message, command] =
      'trials' in each
        ? [`Sweep ${each.name} ended: ${tally(each.counts)}.`, SweepCommand.open]
        : [sentence(each), JobCommand.open];
    notify(message, [each], 'Open', command, { id: each.id });
  }
}

function sentence({ name, state, error }: Job): string {
  const outcome = `Job ${name} ${state === 'cancelled' ? 'was cancelled' : state}.`;
  return state === 'failed' && error ? `${outcome}\n${error.split('\n')[0]}` : outcome;
}

function countsOf(jobs: Job[]): Counts {
  const counts: Counts = {};
  jobs.forEach(({ state }) => (counts[state] = (counts[state] ?? 0) + 1));
  return counts;
}
