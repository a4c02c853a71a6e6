import { Dialog, InputDialog, showDialog } from '@jupyterlab/apputils';

import type { Job } from '../api';

interface Question {
  title: string;
  body: string;
  yes: string;
  no: string;
}

/** Asks for confirmation. The default is no, so that a stray Enter does no harm. */
export async function confirm({ title, body, yes, no }: Question): Promise<boolean> {
  const buttons = [Dialog.cancelButton({ label: no }), Dialog.warnButton({ label: yes })];
  const { button } = await showDialog({ title, body, buttons, defaultButton: 0 });
  return button.accept;
}

export async function tell(title: string, body: string): Promise<void> {
  await showDialog({ title, body, buttons: [Dialog.okButton()] });
}

export async function chooseJob(title: string, jobs: Job[]): Promise<Job | undefined> {
  const items = jobs.map(job => `${nameOf(job)}, ${job.state}`);
  const { value } = await InputDialog.getItem({ title, items });
  return value === null ? undefined : jobs[items.indexOf(value)];
}

/** Returns a job's name with its id, since names need not be unique and a damaged job may have none. */
export function nameOf({ id, name }: Pick<Job, 'id' | 'name'>): string {
  return name && name !== id ? `${name} (${id})` : id;
}
