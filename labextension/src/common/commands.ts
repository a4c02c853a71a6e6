/** Names the commands that the card, the sidebar and the job view share. Each takes `{ id }`. */
export const JobCommand = {
  open: 'dtrain:open-job',
  cancel: 'dtrain:cancel-job',
  delete: 'dtrain:delete-job',
  showCell: 'dtrain:show-cell',
} as const;

/** The same commands for a whole sweep. */
export const SweepCommand = {
  open: 'dtrain:open-sweep',
  cancel: 'dtrain:cancel-sweep',
  delete: 'dtrain:delete-sweep',
} as const;
