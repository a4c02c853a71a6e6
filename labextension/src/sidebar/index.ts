import type { JupyterFrontEndPlugin } from '@jupyterlab/application';

import { arrivalPlugin } from './cells';
import { commandsPlugin } from './commands';
import { panelPlugin } from './panel';
import { statusPlugin } from './status';

export const plugins: JupyterFrontEndPlugin<void>[] = [
  commandsPlugin,
  panelPlugin,
  statusPlugin,
  arrivalPlugin,
];
