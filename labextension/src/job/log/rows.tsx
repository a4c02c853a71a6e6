/** Renders only the visible rows of a log. The top row stays put while pages are added or dropped. */

import * as React from 'react';

import { Line } from './line';
import { type End, indexAt, type LogBuffer } from './buffer';

const ROW_HEIGHT = 18;
const SPARE_ROWS = 40; // drawn beyond each edge
const NEAR = 60 * ROW_HEIGHT;

interface Props {
  buffer: LogBuffer;
  search: string;
  /** Whether each row says which rank printed it. */
  tagged: boolean;
  /** Called when the reader has scrolled, or the pane has been resized. */
  onMove: () => void;
  onJump: (to: End) => void;
}

export function Rows({ buffer, search, tagged, onMove, onJump }: Props): JSX.Element {
  const pane = React.useRef<HTMLDivElement>(null);
  const [viewport, setViewport] = React.useState({ top: 0, height: 0 });
  const drawn = React.useRef({ rows: buffer.rows, opened: buffer.opened, top: 0 });
  const { rows, opened, following } = buffer;

  const measure = React.useCallback(() => {
    const { scrollTop: top, clientHeight: height, scrollHeight } = pane.current!;
    drawn.current.top = top;
    buffer.near = { start: top < NEAR, end: scrollHeight - top - height < NEAR };
    setViewport({ top, height });
    onMove();
  }, [buffer, onMove]);

  React.useLayoutEffect(() => {
    const node = pane.current!;
    if (!node.clientHeight) {
      return;
    }
    const last = drawn.current;
    if (node.scrollTop < last.top && rows === last.rows) {
      return; // the reader's scroll event is on its way
    }
    if (following) {
      node.scrollTop = node.scrollHeight;
    } else if (opened !== last.opened) {
      node.scrollTop = opened?.at === 'start' ? 0 : node.scrollHeight;
    } else {
      const index = Math.floor(last.top / ROW_HEIGHT);
      const at = last.rows[index]?.at ?? Infinity;
      const moved = at === Infinity ? 0 : indexAt(rows, at) - index;
      if (moved) {
        node.scrollTop = last.top + moved * ROW_HEIGHT;
      }
    }
    drawn.current = { rows, opened, top: node.scrollTop };
    measure();
  }, [rows, opened, following, viewport.height, measure]);

  React.useEffect(() => {
    const node = pane.current!;
    const observer = new ResizeObserver(() => {
      if (node.clientHeight) {
        // A browser may forget where a hidden pane was scrolled to.
        node.scrollTop = buffer.following ? node.scrollHeight : drawn.current.top;
        measure();
      } else {
        setViewport(viewport => ({ ...viewport, height: 0 }));
      }
    });
    observer.observe(node);
    return () => observer.disconnect();
  }, [buffer, measure]);

  const onScroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = pane.current!;
    if (clientHeight && scrollTop !== drawn.current.top) {
      const atBottom = scrollHeight - scrollTop - clientHeight < 2;
      buffer.heading = scrollTop < drawn.current.top && !atBottom ? 'start' : 'end';
      buffer.following = atBottom && (buffer.following || !buffer.hasLater);
      measure();
    }
  };

  // In a flood, the next lines would undo a scroll before its event came.
  const leaveTheEnd = () => {
    buffer.heading = 'start';
    buffer.following &&= !pane.current!.scrollTop && !buffer.hasEarlier;
    onMove();
  };

  const onKeyDown = (event: React.KeyboardEvent) => {
    if (event.key === 'Home' || event.key === 'End') {
      event.preventDefault();
      onJump(event.key === 'Home' ? 'start' : 'end');
    } else if (event.key === 'ArrowUp' || event.key === 'PageUp') {
      leaveTheEnd();
    }
  };

  const first = Math.max(0, Math.floor(viewport.top / ROW_HEIGHT) - SPARE_ROWS);
  const shown = rows.slice(first, first + Math.ceil(viewport.height / ROW_HEIGHT) + 2 * SPARE_ROWS);
  const tagWidth = tagged ? Math.max(0, ...shown.map(row => row.source.length)) + 2 : 0;
  return (
    <div
      ref={pane}
      className="dtrain-log"
      role="log"
      aria-live="off"
      aria-label="Log"
      tabIndex={0}
      onScroll={onScroll}
      onWheel={event => event.deltaY < 0 && leaveTheEnd()}
      onKeyDown={onKeyDown}
    >
      <div
        className="dtrain-log-rows"
        style={{
          height: rows.length * ROW_HEIGHT,
          minWidth: `${buffer.widest + tagWidth}ch`,
          lineHeight: `${ROW_HEIGHT}px`,
        }}
      >
        <div style={{ transform: `translateY(${first * ROW_HEIGHT}px)` }}>
          {shown.map(({ source, spans, at }, index) => (
            <div
              key={at === Infinity ? `+${index}` : at}
              className="dtrain-log-row"
              style={{ height: ROW_HEIGHT }}
            >
              {tagged && <span className="dtrain-log-source">{source.padEnd(tagWidth)}</span>}
              <Line spans={spans} search={search} />
            </div>
          ))}
        </div>
      </div>
    </div>
  );
}
