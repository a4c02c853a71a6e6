/** The commands through which the card, the sidebar and the job view meet. Each takes `{ id }`. */
export const JobCommand = {
  open: 'dtrain:open-job',
  cancel: 'dtrain:cancel-job',
  delete: 'dtrain:delete-job',
  showCell: 'dtrain:show-cell',
} as const;

/** The same for all the trials of a sweep. */
export const SweepCommand = {
  open: 'dtrain:open-sweep',
  cancel: 'dtrain:cancel-sweep',
  delete: 'dtrain:delete-sweep',
} as const;
