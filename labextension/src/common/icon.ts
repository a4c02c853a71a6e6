import { LabIcon } from '@jupyterlab/ui-components';

/** Shows one cell above its workers. The theme colours `jp-icon3`. */
export const jobsIcon = new LabIcon({
  name: 'jupyter-dtrain:jobs',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161"
      d="M7 2h10v7h-4v2h8v5h2v6h-6v-6h2v-3h-6v3h2v6H9v-6h2v-3H5v3h2v6H1v-6h2v-5h8V9H7z"/>
  </svg>`,
});

export const curvesIcon = new LabIcon({
  name: 'jupyter-dtrain:curves',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M2 3h2v17h18v2H2zM7 4l6 6 9 1v2l-10-1-6-6zM7 10l5 5 10 1v2l-11-1-5-5z"/>
  </svg>`,
});
