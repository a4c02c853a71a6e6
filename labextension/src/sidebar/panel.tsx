import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { SidePanel } from '@jupyterlab/ui-components';
import { AccordionPanel } from '@lumino/widgets';
import React from 'react';

import { Api } from '../api';
import { View } from '../polling';
import { Clusters } from './clusters';
import { CATEGORY } from './commands';
import { jobsIcon } from '../common/icon';
import { Jobs } from './jobs';

export const SHOW_JOBS = 'dtrain:show-jobs';

class Section extends View {
  constructor(
    label: string,
    private readonly element: React.ReactElement,
  ) {
    super();
    this.title.label = label;
    this.addClass('dtrain-section');
    this.node.tabIndex = -1;
  }

  protected content(): React.ReactNode {
    return this.element;
  }

  /** Focuses the first control, or the section itself until there is one. */
  focus(): void {
    const toControl = () => {
      const control = this.node.querySelector<HTMLElement>('input, a, button');
      (control ?? this.node).focus();
      return control;
    };
    if (!toControl()) {
      const observer = new MutationObserver(() => {
        if (document.activeElement !== this.node || toControl()) {
          observer.disconnect();
        }
      });
      observer.observe(this.node, { childList: true, subtree: true });
    }
  }
}

export const panelPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-dtrain:sidebar',
  description: 'The sidebar of jobs and clusters.',
  autoStart: true,
  optional: [ILayoutRestorer, ICommandPalette],
  activate(app: JupyterFrontEnd, restorer: ILayoutRestorer | null, palette: ICommandPalette | null) {
    const api = new Api(app.serviceManager.serverSettings);
    const run = (command: string, id: string) => void app.commands.execute(command, { id });
    const jobs = new Section('Jobs', <Jobs api={api} run={run} />);
    const clusters = new Section('Clusters', <Clusters api={api} />);

    const panel = new SidePanel();
    const accordion = panel.content as AccordionPanel;
    panel.id = 'dtrain-sidebar';
    panel.title.icon = jobsIcon;
    panel.title.caption = CATEGORY;
    panel.node.setAttribute('role', 'region');
    panel.node.setAttribute('aria-label', CATEGORY);
    panel.addWidget(jobs);
    panel.addWidget(clusters);
    accordion.setRelativeSizes([3, 1]);
    AccordionPanel.setStretch(jobs, 3);
    AccordionPanel.setStretch(clusters, 1);
    app.shell.add(panel, 'left', { rank: 250, type: CATEGORY });
    restorer?.add(panel, panel.id);

    function addCommand(command: string, label: string, section: Section): void {
      app.commands.addCommand(command, {
        label,
        execute: () => {
          app.shell.activateById(panel.id);
          accordion.expand(accordion.widgets.indexOf(section));
          // The palette and the shell both move the focus as they finish.
          requestAnimationFrame(() => section.focus());
        },
      });
      palette?.addItem({ command, category: CATEGORY });
    }
    addCommand(SHOW_JOBS, 'Show Training Jobs', jobs);
    addCommand('dtrain:show-clusters', 'Show Clusters', clusters);
  },
};
