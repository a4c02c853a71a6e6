/** From a job back to the cell that submitted it. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { PageConfig, URLExt } from '@jupyterlab/coreutils';
import type { IDocumentManager } from '@jupyterlab/docmanager';
import { NotebookPanel } from '@jupyterlab/notebook';

import type { Job } from '../api';
import { nameOf } from './dialogs';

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
    if (PageConfig.getOption('notebookPage')) {
      return openInOwnTab(path, cellId);
    }
    panel = documents.openOrReveal(path, 'Notebook');
  }
  if (!(panel instanceof NotebookPanel)) {
    throw new Error(`${path} can't be opened as a notebook.`);
  }
  app.shell.activateById(panel.id);
  await panel.revealed;
  if (cellId && !(await select(panel, cellId))) {
    throw new Error(`The cell that submitted ${nameOf(job)} is no longer in ${path}.`);
  }
}

/** Notebook 7 has one document to a page. */
function openInOwnTab(path: string, cellId: string | null): void {
  const url = URLExt.join(PageConfig.getBaseUrl(), 'notebooks', URLExt.encodeParts(path));
  window.open(cellId ? `${url}#cell-id=${encodeURIComponent(cellId)}` : url, '_blank');
}

async function select({ content }: NotebookPanel, cellId: string): Promise<boolean> {
  const index = content.widgets.findIndex(cell => cell.model.id === cellId);
  if (index >= 0) {
    content.deselectAll();
    content.activeCellIndex = index;
    await content.scrollToItem(index, 'start');
    content.activate();
  }
  return index >= 0;
}
