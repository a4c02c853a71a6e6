/** Opens the page of one job or one sweep in the main area. */

import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { MainAreaWidget, WidgetTracker } from '@jupyterlab/apputils';
import { IEditorLanguageRegistry } from '@jupyterlab/codemirror';

import { Api } from '../api';
import { JobCommand, SweepCommand } from '../common';
import { curvesIcon, jobsIcon } from '../common/icon';
import type { Languages } from './code';
import { SweepPage } from './sweep';
import { JobPage, PageView } from './view';

const PAGES = [
  { noun: 'Job', command: JobCommand.open, icon: jobsIcon, Page: JobPage },
  { noun: 'Sweep', command: SweepCommand.open, icon: curvesIcon, Page: SweepPage },
];

function activate(app: JupyterFrontEnd, restorer: ILayoutRestorer | null, languages: Languages): void {
  const { commands, shell } = app;
  const api = new Api(app.serviceManager.serverSettings);

  for (const { noun, command, icon, Page } of PAGES) {
    const namespace = `dtrain-${noun.toLowerCase()}`;
    const tracker = new WidgetTracker<MainAreaWidget<PageView>>({ namespace });

    const create = (id: string): MainAreaWidget<PageView> => {
      const content = new PageView(id, Page, { api, commands, languages });
      Object.assign(content.title, { caption: `${noun} ${id}`, icon });
      const view = new MainAreaWidget({ content });
      view.id = `${namespace}-${encodeURIComponent(id)}`;
      view.toolbar.hide();
      shell.add(view, 'main', { type: noun });
      if (!view.parent) {
        // Notebook 7 keeps its main area for one document.
        shell.add(view, 'right');
      }
      void tracker.add(view);
      return view;
    };

    commands.addCommand(command, {
      label: `Open ${noun}`,
      describedBy: { args: { type: 'object', properties: { id: { type: 'string' } }, required: ['id'] } },
      execute: ({ id }) => {
        if (typeof id !== 'string' || !id) {
          throw new Error(`${command} needs the id of a ${noun.toLowerCase()}.`);
        }
        shell.activateById((tracker.find(view => view.content.subject === id) ?? create(id)).id);
      },
    });

    void restorer?.restore(tracker, {
      command,
      args: view => ({ id: view.content.subject }),
      name: view => view.content.subject,
    });
  }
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
