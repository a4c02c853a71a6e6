import { caretDownIcon, caretRightIcon } from '@jupyterlab/ui-components';
import React from 'react';

import type { SweepRow } from '../api';
import { counted, formatAge, StateBadge, SweepCommand, tally } from '../common';
import { curvesIcon } from '../common/icon';
import { IconButton } from './buttons';
import { nameOf } from './dialogs';
import { Row, type RowProps } from './row';

/** The most trials to list below an unfolded sweep. The sweep's own page has them all. */
export const MOST_TRIALS = 100;

interface Props extends RowProps {
  sweep: SweepRow;
  unfolded: boolean;
  onFold: (unfolded: boolean) => void;
}

export function SweepGroup({ sweep, unfolded, onFold, ...shared }: Props): React.ReactElement {
  const total = Object.values(sweep.counts).reduce((sum, count) => sum + count, 0);
  const trials = `${sweep.matching < total ? `${sweep.matching} of ` : ''}${counted(total, 'trial')}`;
  const Caret = unfolded ? caretDownIcon : caretRightIcon;
  return (
    <Row
      {...shared}
      of={sweep}
      noun="sweep"
      commands={SweepCommand}
      marks={{ 'data-sweep': sweep.id }}
      summary={{
        title: `Sweep ${nameOf(sweep)}`,
        'aria-expanded': unfolded,
        onClick: () => onFold(!unfolded),
        onKeyDown: ({ key }) => ['ArrowLeft', 'ArrowRight'].includes(key) && onFold(key === 'ArrowRight'),
      }}
      actions={
        <IconButton
          icon={curvesIcon}
          label="Compare trials"
          tabIndex={shared.tabIndex}
          onClick={() => shared.run(SweepCommand.open, sweep.id)}
        />
      }
    >
      <span className="dtrain-row-name">
        <Caret.react tag="span" className="dtrain-row-caret" aria-hidden />
        {sweep.name || sweep.id}
      </span>
      <span className="dtrain-row-age">{formatAge(sweep.submitted_at)}</span>
      <span className="dtrain-row-status">
        <StateBadge state={sweep.state} />
        {trials}
      </span>
      <span className="dtrain-row-facts">
        {sweep.backend} · {tally(sweep.counts)}
      </span>
      {unfolded && sweep.matching > MOST_TRIALS && (
        <span className="dtrain-row-remark">The first {MOST_TRIALS} are listed. Search for others.</span>
      )}
    </Row>
  );
}
