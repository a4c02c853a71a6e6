import * as React from 'react';

import { cut, type Span, Terminal } from './terminal';

/** Shows one row of a terminal, with each match of `search` marked. */
export function Line({ spans, search = '' }: { spans: readonly Span[]; search?: string }): JSX.Element {
  const parts: React.ReactNode[] = [];
  let done = 0;
  if (search) {
    const pattern = new RegExp(search.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&'), 'gi');
    const text = spans.map(span => span.text).join('');
    for (const { index, 0: found } of text.matchAll(pattern)) {
      parts.push(styled(cut(spans, done, index)));
      done = index + found.length;
      parts.push(<mark key={index}>{styled(cut(spans, index, done))}</mark>);
    }
  }
  return <>{[...parts, styled(cut(spans, done, Infinity))]}</>;
}

/** Shows the whole of a short text that may hold terminal colours. */
export function Printed({ text }: { text: string }): JSX.Element {
  const lines = React.useMemo(() => {
    const terminal = new Terminal();
    terminal.feed('', text, 0);
    return terminal.rows().map((row, index) => (
      <React.Fragment key={index}>
        <Line spans={row.spans} />
        {'\n'}
      </React.Fragment>
    ));
  }, [text]);
  return <pre className="dtrain-job-text">{lines}</pre>;
}

function styled(spans: readonly Span[]): JSX.Element[] {
  return spans.map(({ text, style }, index) => (
    <span key={index} style={style}>
      {text}
    </span>
  ));
}
