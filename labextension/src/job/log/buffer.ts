/** Holds the part of a log that is in memory: a bounded run of pages, which moves with the reader. */

import type { LogPage } from '../../api';
import { type Row, Terminal } from './terminal';

const MOST_ROWS = 30_000;
const MOST_CHARACTERS = 8_000_000; // a progress bar draws much text in few rows
const ENOUGH_CHARACTERS = 1_000_000; // read without any scrolling, to fill the view
const FEWEST_PAGES = 2;

export type End = 'start' | 'end';
type Read = (cursor: { before?: string; after?: string }) => Promise<LogPage>;

interface Page extends LogPage {
  /** The page's position in the text, counted from the first page that was read. */
  start: number;
  end: number;
}

export class LogBuffer {
  rows: readonly Row[] = [];
  /** Whether new lines are kept in view. */
  following = true;
  /** The end that the reader moves towards. Loading only there keeps a full buffer from oscillating. */
  heading: End = 'end';
  /** Which ends of the buffer the reader can almost see. */
  near = { start: false, end: false };
  /** The end at which the buffer was last reset. Rows from before that can't be found by their `at`. */
  opened: { at: End } | null = null;

  private pages: Page[] = [];
  private terminal = new Terminal();
  private destination: { at: End } | null = { at: 'end' };
  private reading: Promise<void> | null = null;

  constructor(private readonly read: Read) {}

  get widest(): number {
    return this.terminal.widest;
  }

  get hasEarlier(): boolean {
    return this.pages.length > 0 && this.pages[0].before !== null;
  }

  get hasLater(): boolean {
    return this.pages.length > 0 && this.last.more;
  }

  /** Whether the reader waits for lines that the server already has. */
  get isBehind(): boolean {
    return this.destination !== null || this.wantsEarlier || (this.wantsLater && this.hasLater);
  }

  jump(to: End): void {
    this.following = to === 'end';
    this.heading = 'end';
    this.destination = { at: to };
  }

  /** Reads whatever the reader needs next. */
  advance(): Promise<void> {
    return (this.reading ??= this.step().finally(() => (this.reading = null)));
  }

  private get last(): Page {
    return this.pages[this.pages.length - 1];
  }

  private get wantsEarlier(): boolean {
    if (!this.hasEarlier || !this.near.start) {
      return false;
    }
    return this.following ? this.characters < ENOUGH_CHARACTERS : this.heading === 'start';
  }

  private get wantsLater(): boolean {
    return this.following || (this.near.end && this.heading === 'end');
  }

  private get characters(): number {
    return this.last.end - this.pages[0].start;
  }

  private get isFull(): boolean {
    return this.terminal.finished.length > MOST_ROWS || this.characters > MOST_CHARACTERS;
  }

  private async step(): Promise<void> {
    if (!this.destination && this.wantsLater) {
      const page = await this.read({ after: this.last.after });
      if (page.more && this.following) {
        this.destination ??= { at: 'end' };
      } else {
        this.append(page);
      }
    }
    const { destination } = this;
    if (destination) {
      const page = await this.read(destination.at === 'start' ? { after: '' } : {});
      this.redraw([placed(page, 0)]);
      this.opened = destination;
      this.destination = this.destination === destination ? null : this.destination;
    } else if (this.wantsEarlier) {
      this.prepend(await this.read({ before: this.pages[0].before! }));
    }
  }

  private append(page: LogPage): void {
    if (!page.pieces.length) {
      Object.assign(this.last, { after: page.after, more: page.more });
      return;
    }
    this.pages.push(placed(page, this.last.end));
    this.draw(this.last);
    while (this.isFull && this.pages.length > FEWEST_PAGES) {
      const { finished } = this.terminal;
      finished.splice(0, indexAt(finished, this.pages.shift()!.end));
    }
    this.rows = this.terminal.rows();
  }

  private prepend(page: LogPage): void {
    if (!page.pieces.length) {
      this.pages[0].before = page.before;
      return;
    }
    while (!this.following && this.isFull && this.pages.length > FEWEST_PAGES) {
      const { finished } = this.terminal;
      finished.length = indexAt(finished, this.pages.pop()!.start);
      this.last.more = true;
    }
    this.redraw([placed(page, this.pages[0].start - size(page)), ...this.pages]);
  }

  private redraw(pages: Page[]): void {
    this.pages = pages;
    this.terminal = new Terminal();
    pages.forEach(page => this.draw(page));
    this.rows = this.terminal.rows();
  }

  private draw({ pieces, start }: Page): void {
    for (const { source, text } of pieces) {
      this.terminal.feed(source, text, start);
      start += text.length;
    }
  }
}

/** Returns the index of the first row that ended at or after a position in the text. */
export function indexAt(rows: readonly Row[], at: number): number {
  let [low, high] = [0, rows.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    [low, high] = rows[middle].at < at ? [middle + 1, high] : [low, middle];
  }
  return low;
}

function size(page: LogPage): number {
  return page.pieces.reduce((sum, piece) => sum + piece.text.length, 0);
}

function placed(page: LogPage, start: number): Page {
  return { ...page, start, end: start + size(page) };
}
