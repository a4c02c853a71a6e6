import React from 'react';

interface Props {
  kind?: 'note' | 'warning' | 'error';
}

/** Shows a sentence in a view, which a screen reader announces. */
export function Message({ kind = 'note', children }: React.PropsWithChildren<Props>): React.ReactElement {
  return (
    <div className="dtrain-message" data-kind={kind} role={kind === 'note' ? 'status' : 'alert'}>
      {children}
    </div>
  );
}

/** Shows the parts of a text that stand between backticks as code. */
export function withCode(text: string): React.ReactNode[] {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part));
}
