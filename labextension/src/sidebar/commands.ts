/** Registers the job and sweep commands. A caller gives only an id; all text shown comes from the server. */

import type { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { IDocumentManager } from '@jupyterlab/docmanager';

import { Api, ApiError, Job } from '../api';
import { counted, isLive, JobCommand, SweepCommand, tally } from '../common';
import { showCell } from './cells';
import { chooseJob, confirm, nameOf, tell } from './dialogs';

export const CATEGORY = 'Training Jobs';
const MOST_CHOICES = 100;

interface Action {
  command: string;
  title: string;
  /** Which jobs to offer when none is named, and what to say if there are none. */
  offer: { state?: string; only?: (job: Job) => boolean; otherwise: string };
  act: (id: string) => Promise<unknown>;
}

export const commandsPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-dtrain:commands',
  description: 'Commands that cancel a job, delete it and find its cell.',
  autoStart: true,
  requires: [IDocumentManager],
  optional: [ICommandPalette],
  activate(app: JupyterFrontEnd, documents: IDocumentManager, palette: ICommandPalette | null) {
    const api = new Api(app.serviceManager.serverSettings);
    const actions: Action[] = [
      {
        command: 'dtrain:choose-job',
        title: 'Open Job',
        offer: { otherwise: 'There are no jobs yet.' },
        act: id => app.commands.execute(JobCommand.open, { id }),
      },
      {
        command: JobCommand.showCell,
        title: "Go to Job's Cell",
        offer: { only: job => !!job.notebook, otherwise: 'No recent job came from a notebook here.' },
        act: async id => showCell(app, documents, await api.job(id)),
      },
      {
        command: JobCommand.cancel,
        title: 'Cancel Job',
        offer: { state: 'pending,running', otherwise: 'No job is running.' },
        act: id => cancel(api, id),
      },
      {
        command: JobCommand.delete,
        title: 'Delete Job',
        offer: { state: 'succeeded,failed,cancelled,damaged', otherwise: 'No job has ended.' },
        act: id => remove(api, id),
      },
    ];
    for (const action of actions) {
      app.commands.addCommand(action.command, {
        label: `${action.title}…`,
        execute: ({ id }) => perform(api, action, typeof id === 'string' ? id : undefined),
      });
      palette?.addItem({ command: action.command, category: CATEGORY });
    }
    for (const [command, title, act] of [
      [SweepCommand.cancel, 'Cancel Sweep', cancelSweep],
      [SweepCommand.delete, 'Delete Sweep', removeSweep],
    ] as const) {
      app.commands.addCommand(command, {
        label: `${title}…`,
        execute: ({ id }) =>
          act(api, typeof id === 'string' ? id : '').catch((error: Error) => tell(title, error.message)),
      });
    }
  },
};

async function perform(api: Api, action: Action, given?: string): Promise<void> {
  try {
    const id = given ?? (await askWhich(api, action));
    if (id !== undefined) {
      await action.act(id);
    }
  } catch (error) {
    await tell(action.title, (error as Error).message);
  }
}

async function askWhich(api: Api, { title, offer }: Action): Promise<string | undefined> {
  const page = await api.jobs({ state: offer.state, limit: MOST_CHOICES });
  const jobs = offer.only ? page.jobs.filter(offer.only) : page.jobs;
  if (!jobs.length) {
    throw new Error(offer.otherwise);
  }
  return (await chooseJob(title, jobs))?.id;
}

async function cancel(api: Api, id: string): Promise<void> {
  const job = await api.job(id);
  if (!isLive(job.state)) {
    throw new Error(`Job ${nameOf(job)} has already ended.`);
  }
  const body = `Cancel ${nameOf(job)} on ${job.backend}? Its ranks will stop. Its logs and files are kept.`;
  if (await confirm({ title: 'Cancel Job', body, yes: 'Cancel Job', no: 'Keep Running' })) {
    await api.cancel(id);
  }
}

async function remove(api: Api, id: string): Promise<void> {
  const job = await api.job(id).catch((error: unknown) => {
    if (error instanceof ApiError && error.status === 409) {
      return { id, name: '', state: 'damaged' };
    }
    throw error;
  });
  if (isLive(job.state)) {
    throw new Error(`Job ${nameOf(job)} is still ${job.state}. Cancel it first.`);
  }
  const body = `Delete ${nameOf(job)}, with its logs, results and artifacts? This can't be undone.`;
  if (await confirm({ title: 'Delete Job', body, yes: 'Delete', no: 'Keep' })) {
    await api.delete(id);
  }
}

async function cancelSweep(api: Api, id: string): Promise<void> {
  const sweep = await api.sweep(id);
  if (!isLive(sweep.state)) {
    throw new Error(`Sweep ${nameOf(sweep)} has already ended.`);
  }
  const body = `Cancel ${nameOf(sweep)}, with ${tally(sweep.counts)}? No further trial will start. Logs and files are kept.`;
  if (await confirm({ title: 'Cancel Sweep', body, yes: 'Cancel Sweep', no: 'Keep Running' })) {
    await api.cancel(id, 'sweeps');
  }
}

async function removeSweep(api: Api, id: string): Promise<void> {
  const sweep = await api.sweep(id);
  if (isLive(sweep.state)) {
    throw new Error(`Sweep ${nameOf(sweep)} is still ${sweep.state}. Cancel it first.`);
  }
  const trials = counted(sweep.trials.length, 'trial');
  const body = `Delete ${nameOf(sweep)} and its ${trials}, with their logs, results and artifacts? This can't be undone.`;
  if (await confirm({ title: 'Delete Sweep', body, yes: 'Delete', no: 'Keep' })) {
    await api.delete(id, 'sweeps');
  }
}
