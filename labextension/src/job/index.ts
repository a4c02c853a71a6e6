/** The job view: all there is to know about one job, in the main area. */

import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { MainAreaWidget, WidgetTracker } from '@jupyterlab/apputils';
import { IEditorLanguageRegistry } from '@jupyterlab/codemirror';

import { Api } from '../api';
import { JobCommand } from '../common';
import type { Languages } from './code';
import { JobView } from './view';

function activate(app: JupyterFrontEnd, restorer: ILayoutRestorer | null, languages: Languages): void {
  const { commands, shell } = app;
  const api = new Api(app.serviceManager.serverSettings);
  const tracker = new WidgetTracker<MainAreaWidget<JobView>>({ namespace: 'dtrain-job' });

  function create(id: string): MainAreaWidget<JobView> {
    const view = new MainAreaWidget({ content: new JobView(id, { api, commands, languages }) });
    view.id = `dtrain-job-${encodeURIComponent(id)}`;
    view.toolbar.hide();
    shell.add(view, 'main', { type: 'Job' });
    if (!view.parent) {
      // Notebook 7 keeps its main area for one document.
      shell.add(view, 'right');
    }
    void tracker.add(view);
    return view;
  }

  commands.addCommand(JobCommand.open, {
    label: 'Open Job',
    describedBy: { args: { type: 'object', properties: { id: { type: 'string' } }, required: ['id'] } },
    execute: ({ id }) => {
      if (typeof id !== 'string' || !id) {
        throw new Error(`${JobCommand.open} needs the id of a job.`);
      }
      shell.activateById((tracker.find(view => view.content.jobId === id) ?? create(id)).id);
    },
  });

  void restorer?.restore(tracker, {
    command: JobCommand.open,
    args: view => ({ id: view.content.jobId }),
    name: view => view.content.jobId,
  });
}

export const plugins: JupyterFrontEndPlugin<void>[] = [
  {
    id: 'jupyter-dtrain:job',
    description: "Shows a job's log, curves, nodes, code, error and artifacts.",
    autoStart: true,
    optional: [ILayoutRestorer, IEditorLanguageRegistry],
    activate,
  },
];
