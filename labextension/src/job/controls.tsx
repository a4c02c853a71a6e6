import { Button, type LabIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Message } from '../common';

const TYPING_PAUSE = 250;

interface ActionProps extends React.ButtonHTMLAttributes<HTMLButtonElement> {
  label: string;
  icon?: LabIcon;
}

export function Action({ label, icon: Icon, ...rest }: ActionProps): JSX.Element {
  return (
    <Button minimal small type="button" className="dtrain-job-action" {...rest}>
      {Icon && <Icon.react tag="span" width="14px" height="14px" aria-hidden />}
      {label}
    </Button>
  );
}

/** Reports its text once typing pauses. */
export function SearchBox({
  label,
  onSearch,
}: {
  label: string;
  onSearch: (text: string) => void;
}): JSX.Element {
  const [text, setText] = React.useState('');
  React.useEffect(() => {
    const timer = window.setTimeout(() => onSearch(text), TYPING_PAUSE);
    return () => window.clearTimeout(timer);
  }, [text, onSearch]);
  return (
    <input
      type="search"
      className="dtrain-job-search"
      aria-label={label}
      placeholder={label}
      spellCheck={false}
      maxLength={200}
      value={text}
      onChange={event => setText(event.target.value)}
    />
  );
}

/** The error that the page already shows at its top, so that tabs don't repeat it. */
export const PageError = React.createContext<Error | undefined>(undefined);

export function Problem({ error }: { error?: Error }): JSX.Element | null {
  const pageError = React.useContext(PageError);
  return error && !pageError ? <Message kind="error">{error.message}</Message> : null;
}

export function Empty({ children }: React.PropsWithChildren): JSX.Element {
  return <p className="dtrain-job-empty">{children}</p>;
}
