/** Emulates a terminal for each source of a log, so that progress bars redraw in place. */

import { PLAIN, applyStyleCodes, type Style } from './styles';

export interface Span {
  readonly text: string;
  readonly style: Style;
}

export interface Row {
  readonly source: string;
  readonly spans: readonly Span[];
  /** Where in the text the row ended, which identifies it across redraws. Infinity while it is unfinished. */
  readonly at: number;
}

const COLUMNS = 2000; // a longer line wraps
const TAB = 8;
const FURTHEST_UP = 200; // rows
const MOST_UNFINISHED = 16; // or the progress bars of a large job would crowd out all else

const CONTROL =
  /\x1b\[([0-?]*)[ -/]*([@-~]?)|\x1b[\]PX^_][^\x07\x1b\n]*|\x1b[ -/]*[0-~]?|[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const HALF_AN_ESCAPE = /\x1b(\[[0-?]{0,40})?$/;

/** Tracks where one source is writing. */
class Cursor {
  row: readonly Span[] = [];
  below: (readonly Span[])[] = [];
  column = 0;
  style = PLAIN;
  held = ''; // an escape whose end is in the next piece

  constructor(readonly source: string) {}

  write(text: string): void {
    const end = this.column + text.length;
    const before = cut(this.row, 0, this.column);
    const gap = this.column - width(before);
    if (gap > 0) {
      before.push({ text: ' '.repeat(gap), style: PLAIN });
    }
    const joined = before[before.length - 1]?.style === this.style ? before.pop()!.text : '';
    this.row = [...before, { text: joined + text, style: this.style }, ...cut(this.row, end, COLUMNS)];
    this.column = end;
  }
}

export class Terminal {
  /** The finished rows, in the order they ended. */
  finished: Row[] = [];
  widest = 0;
  private readonly cursors = new Map<string, Cursor>();

  /** Returns the finished rows, then those that each source is still drawing. */
  rows(): Row[] {
    const unfinished = [...this.cursors.values()]
      .sort((a, b) => a.source.length - b.source.length || a.source.localeCompare(b.source))
      .flatMap(({ source, row, below }) => [row, ...below].map(spans => ({ source, spans, at: Infinity })))
      .filter(row => row.spans.some(span => span.text.trim()));
    return this.finished.concat(unfinished.slice(0, MOST_UNFINISHED));
  }

  /** Draws a piece that lies at `start` in the whole text. */
  feed(source: string, piece: string, start: number): void {
    const cursor = this.cursors.get(source) ?? new Cursor(source);
    this.cursors.set(source, cursor);
    let text = cursor.held + piece;
    start -= cursor.held.length;
    cursor.held = HALF_AN_ESCAPE.exec(text.slice(-50))?.[0] ?? '';
    text = text.slice(0, text.length - cursor.held.length);

    let done = 0;
    for (const found of text.matchAll(CONTROL)) {
      this.write(cursor, text.slice(done, found.index), start + done);
      this.applyControl(cursor, found, start + found.index);
      done = found.index + found[0].length;
    }
    this.write(cursor, text.slice(done), start + done);
  }

  private write(cursor: Cursor, text: string, at: number): void {
    for (let done = 0; done < text.length;) {
      if (cursor.column >= COLUMNS) {
        this.endRow(cursor, at + done);
      }
      const part = text.slice(done, done + COLUMNS - cursor.column);
      cursor.write(part);
      this.widest = Math.max(this.widest, cursor.column);
      done += part.length;
    }
  }

  private applyControl(cursor: Cursor, [control, parameters, command]: RegExpMatchArray, at: number): void {
    const count = Math.min(Number(parameters) || 1, COLUMNS);
    switch (command ?? control) {
      case '\n':
        return this.endRow(cursor, at);
      case '\r':
        cursor.column = 0;
        break;
      case '\t':
        cursor.column += TAB - (cursor.column % TAB);
        break;
      case '\b':
      case 'D':
        cursor.column = Math.max(0, cursor.column - count);
        break;
      case 'C':
        cursor.column += count;
        break;
      case 'G':
        cursor.column = count - 1;
        break;
      case 'K':
        cursor.row = parameters === '2' ? [] : cut(cursor.row, 0, cursor.column);
        break;
      case 'F':
        cursor.column = 0;
        return this.moveUp(cursor, count);
      case 'A':
        return this.moveUp(cursor, count);
      case 'm':
        cursor.style = applyStyleCodes(cursor.style, parameters);
    }
  }

  private endRow(cursor: Cursor, at: number): void {
    this.finished.push({ source: cursor.source, spans: cursor.row, at });
    cursor.row = cursor.below.shift() ?? [];
    cursor.column = 0;
  }

  /** Moves the cursor up, which reopens the source's last finished rows. */
  private moveUp(cursor: Cursor, count: number): void {
    const floor = Math.max(0, this.finished.length - FURTHEST_UP);
    for (let index = this.finished.length - 1; index >= floor && count > 0; index--) {
      if (this.finished[index].source === cursor.source) {
        cursor.below = [cursor.row, ...cursor.below.slice(0, FURTHEST_UP)];
        cursor.row = this.finished.splice(index, 1)[0].spans;
        count--;
      }
    }
  }
}

/** Returns the part of a row between two columns. */
export function cut(spans: readonly Span[], from: number, to: number): Span[] {
  const kept: Span[] = [];
  let column = 0;
  for (const { text, style } of spans) {
    const part = text.slice(Math.max(0, from - column), Math.max(0, to - column));
    if (part) {
      kept.push({ text: part, style });
    }
    column += text.length;
  }
  return kept;
}

function width(spans: readonly Span[]): number {
  return spans.reduce((sum, span) => sum + span.text.length, 0);
}
