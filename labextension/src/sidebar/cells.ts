/** Navigates from a job to the cell that submitted it. */

import type { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { PageConfig, URLExt } from '@jupyterlab/coreutils';
import type { IDocumentManager } from '@jupyterlab/docmanager';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';

import type { Job } from '../api';
import { nameOf } from './dialogs';

const FRAGMENT = '#cell-id=';

export const cellLinksPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-dtrain:cell-links',
  description: "Goes to the cell that a page's address names, which Notebook 7 does not do as it loads.",
  autoStart: true,
  optional: [INotebookTracker],
  activate(_: JupyterFrontEnd, notebooks: INotebookTracker | null) {
    const { hash } = window.location;
    if (notebooks && isNotebook7() && hash.startsWith(FRAGMENT)) {
      notebooks.widgetAdded.connect((_, panel) => void select(panel, hash.slice(FRAGMENT.length)));
    }
  },
};

export async function showCell(app: JupyterFrontEnd, documents: IDocumentManager, job: Job): Promise<void> {
  const { notebook: path, cell_id: cellId } = job;
  if (!path) {
    throw new Error(`Job ${nameOf(job)} did not come from a notebook that this server has.`);
  }
  let panel = documents.findWidget(path, 'Notebook');
  if (!panel) {
    await app.serviceManager.contents.get(path, { content: false }).catch(() => {
      throw new Error(`${path} can't be opened. It may have been moved or renamed since.`);
    });
    if (isNotebook7()) {
      return openInOwnTab(path, cellId);
    }
    panel = documents.openOrReveal(path, 'Notebook');
  }
  if (!(panel instanceof NotebookPanel)) {
    throw new Error(`${path} can't be opened as a notebook.`);
  }
  app.shell.activateById(panel.id);
  if (cellId && !(await select(panel, cellId))) {
    throw new Error(`The cell that submitted ${nameOf(job)} is no longer in ${path}.`);
  }
}

function isNotebook7(): boolean {
  return !!PageConfig.getOption('notebookPage');
}

/** Opens the notebook in a new browser tab, since Notebook 7 has one document to a page. */
function openInOwnTab(path: string, cellId: string | null): void {
  const url = URLExt.join(PageConfig.getBaseUrl(), 'notebooks', URLExt.encodeParts(path));
  window.open(cellId ? `${url}${FRAGMENT}${encodeURIComponent(cellId)}` : url, '_blank');
}

async function select({ content, revealed }: NotebookPanel, cellId: string): Promise<boolean> {
  await revealed;
  const index = content.widgets.findIndex(cell => cell.model.id === cellId);
  if (index >= 0) {
    content.deselectAll();
    content.activeCellIndex = index;
    content.activate();
    await content.setFragment(FRAGMENT + cellId);
  }
  return index >= 0;
}
