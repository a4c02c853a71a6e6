import type { JupyterFrontEndPlugin } from '@jupyterlab/application';

import { cellLinksPlugin } from './cells';
import { commandsPlugin } from './commands';
import { panelPlugin } from './panel';
import { statusPlugin } from './status';

export const plugins: JupyterFrontEndPlugin<void>[] = [
  commandsPlugin,
  panelPlugin,
  statusPlugin,
  cellLinksPlugin,
];
