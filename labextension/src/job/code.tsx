import type { IEditorLanguageRegistry } from '@jupyterlab/codemirror';
import { HTMLSelect } from '@jupyterlab/ui-components';
import * as React from 'react';

import type { Api, CodeFile } from '../api';
import { Message } from '../common';
import { Empty, Problem } from './controls';
import { ScrollPane, useTabPolled } from './tabs';

export type Languages = IEditorLanguageRegistry | null;

export function Code({ api, id, languages }: { api: Api; id: string; languages: Languages }): JSX.Element {
  const [index, setIndex] = React.useState(0);
  const { data, error } = useTabPolled(
    React.useCallback(signal => api.code(id, signal), [api, id]),
    null,
  );
  const file = data?.files.at(index);
  return (
    <>
      {data && data.files.length > 0 && (
        <div className="dtrain-job-toolbar">
          <HTMLSelect
            aria-label="File"
            value={index}
            onChange={event => setIndex(Number(event.target.value))}
          >
            {data.files.map(({ path, label }, index) => (
              <option key={index} value={index}>
                {label || path}
              </option>
            ))}
          </HTMLSelect>
        </div>
      )}
      <Problem error={error} />
      {file?.truncated && <Message>This file is long, and only its start is shown.</Message>}
      {file ? (
        <Listing key={index} file={file} languages={languages} />
      ) : (
        data && <Empty>No code was kept.</Empty>
      )}
    </>
  );
}

function Listing({ file, languages }: { file: CodeFile; languages: Languages }): JSX.Element {
  const node = React.useRef<HTMLPreElement>(null);
  const { path } = file;
  const text = file.text.trimEnd();
  React.useEffect(() => {
    const [pre, coloured] = [node.current!, document.createElement('code')];
    pre.textContent = text;
    const language = languages?.findByFileName(path);
    if (language) {
      // It stays plain if the language can't be loaded.
      languages?.highlight(text, language, coloured).then(() => pre.replaceChildren(coloured), console.warn);
    }
  }, [path, text, languages]);
  const numbers = text.split('\n').map((_, index) => index + 1);
  return (
    <ScrollPane label="Submitted code">
      <div className="dtrain-job-listing">
        <pre className="dtrain-job-numbers" aria-hidden>
          {numbers.join('\n')}
        </pre>
        <pre ref={node} className="dtrain-job-source" />
      </div>
    </ScrollPane>
  );
}
