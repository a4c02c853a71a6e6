import { LabIcon, launchIcon } from '@jupyterlab/ui-components';
import React from 'react';

interface ButtonProps {
  icon: LabIcon;
  label: string;
  onClick: () => void;
  disabled?: boolean;
  tabIndex?: number;
}

/** Renders an icon button. It keeps the focus when disabled, as Next does on the last page. */
export function IconButton({ icon, label, onClick, disabled, tabIndex }: ButtonProps): React.ReactElement {
  return (
    <button
      className="dtrain-icon-button"
      title={label}
      aria-label={label}
      aria-disabled={disabled}
      tabIndex={tabIndex}
      onClick={disabled ? undefined : onClick}
    >
      <icon.react tag="span" />
    </button>
  );
}

interface LinkProps {
  href: string | null;
  label: string;
  tabIndex?: number;
}

/** Renders an icon link. The address comes from a backend, so only HTTP and HTTPS are allowed. */
export function IconLink({ href, label, tabIndex }: LinkProps): React.ReactElement | null {
  if (!href || !/^https?:\/\//i.test(href)) {
    return null;
  }
  return (
    <a
      className="dtrain-icon-button"
      href={href}
      target="_blank"
      rel="noopener noreferrer"
      title={label}
      aria-label={label}
      tabIndex={tabIndex}
    >
      <launchIcon.react tag="span" />
    </a>
  );
}
