/** Converts a terminal's colour codes to CSS that reads in a light theme and in a dark one. */

import type { CSSProperties } from 'react';

export type Style = Readonly<CSSProperties>;

export const PLAIN: Style = {};

// Black and white become the theme's own text.
const NAMES = ['', 'red', 'green', 'yellow', 'blue', 'magenta', 'cyan', '', 'grey'];
const EFFECTS: Record<number, Style> = {
  1: { fontWeight: 'bold' },
  2: { opacity: 0.7 },
  3: { fontStyle: 'italic' },
  4: { textDecoration: 'underline' },
  22: { fontWeight: undefined, opacity: undefined },
  23: { fontStyle: undefined },
  24: { textDecoration: undefined },
  39: { color: undefined },
  49: { backgroundColor: undefined },
};

/** Returns the style after `ESC [ parameters m`. */
export function applyStyleCodes(style: Style, parameters: string): Style {
  const codes = parameters.split(';').map(Number);
  while (codes.length) {
    const code = codes.shift()!;
    const [group, index] = [Math.floor(code / 10), code % 10];
    if (code === 0) {
      style = PLAIN;
    } else if (code in EFFECTS) {
      style = { ...style, ...EFFECTS[code] };
    } else if ([3, 4, 9, 10].includes(group)) {
      const colour = index === 8 ? extended(codes) : named(code === 90 ? 8 : index);
      style =
        group % 3 === 0
          ? { ...style, color: colour && `color-mix(in srgb, ${colour} 75%, var(--jp-content-font-color0))` }
          : { ...style, backgroundColor: colour && `color-mix(in srgb, ${colour} 30%, transparent)` };
    }
  }
  return style;
}

function named(index: number): string | undefined {
  const name = NAMES[index <= 8 ? index : index - 8];
  return name ? `var(--dtrain-ansi-${name})` : undefined;
}

/** Takes the colour after a 38 or 48 off `codes`: one of 256, or red, green and blue. */
function extended(codes: number[]): string | undefined {
  if (codes.shift() === 2) {
    return middleTone(codes.splice(0, 3));
  }
  const index = codes.shift() ?? 0;
  if (index < 16 || index >= 232) {
    return named(index < 16 ? index : 8);
  }
  return middleTone([36, 6, 1].map(place => 51 * (Math.floor((index - 16) / place) % 6)));
}

function middleTone(channels: number[]): string {
  const mean = channels.reduce((sum, channel) => sum + channel, 0) / 3;
  const shift = Math.min(Math.max(mean, 110), 140) - mean;
  return `rgb(${channels.map(channel => Math.round(channel + shift)).join()})`;
}
