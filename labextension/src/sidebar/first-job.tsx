import { Clipboard } from '@jupyterlab/apputils';
import { checkIcon, copyIcon } from '@jupyterlab/ui-components';
import React, { useState } from 'react';

import { IconButton } from './buttons';

const SETUP = `%load_ext jupyter_dtrain
import jupyter_dtrain as dtrain`;

const JOB = `%%dtrain submit --procs 2
for n in range(1, 100):
    dtrain.log(loss=1 / n)
print(dtrain.rank())`;

/** Shows how to submit a first job, while the store is empty. */
export function FirstJob(): React.ReactElement {
  return (
    <div className="dtrain-first-job">
      <h3>No jobs yet</h3>
      <p>In a notebook, run this cell once:</p>
      <Cell source={SETUP} />
      <p>Then one line on top of any cell runs it on many workers:</p>
      <Cell source={JOB} />
      <p>
        That uses this machine. Add <code>--backend</code> for a cluster or a cloud.
      </p>
    </div>
  );
}

function Cell({ source }: { source: string }): React.ReactElement {
  const [copied, setCopied] = useState(false);
  return (
    <div className="dtrain-first-job-cell" onBlur={() => setCopied(false)}>
      <pre>{source}</pre>
      <IconButton
        icon={copied ? checkIcon : copyIcon}
        label={copied ? 'Copied' : 'Copy cell'}
        onClick={() => {
          Clipboard.copyToSystem(source);
          setCopied(true);
        }}
      />
    </div>
  );
}
