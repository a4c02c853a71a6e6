/** Patches the card's HTML in place, so that what the user has opened, selected or scrolled to stays. */

import type { IRenderMime } from '@jupyterlab/rendermime';
import React, { useLayoutEffect, useRef } from 'react';

interface Props {
  html: string;
  sanitizer: IRenderMime.ISanitizer;
}

export function Drawing({ html, sanitizer }: Props): React.ReactElement {
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const host = ref.current!;
    const wanted = new DOMParser().parseFromString(sanitizer.sanitize(html), 'text/html').body;
    const done = new AbortController();
    const draw = () => patchChildren(host, wanted) && done.abort();
    // A part that is being read is held back, and catches up when the user lets go of it.
    document.addEventListener('selectionchange', draw, { signal: done.signal });
    host.addEventListener('scroll', draw, { capture: true, signal: done.signal });
    draw();
    return () => done.abort();
  }, [html, sanitizer]);
  return <div ref={ref} className="dtrain-card-drawing jp-RenderedHTMLCommon" onKeyDown={keepArrows} />;
}

/** Lets the arrow keys scroll a focused log. The notebook would otherwise move to another cell. */
function keepArrows(event: React.KeyboardEvent): void {
  if (event.key === 'ArrowUp' || event.key === 'ArrowDown') {
    event.stopPropagation();
  }
}

/** Returns false if some part was held back. */
function patchChildren(parent: Node, wanted: Node): boolean {
  let complete = true;
  const old = [...parent.childNodes];
  for (const child of wanted.childNodes) {
    const index = old.findIndex(candidate => kindOf(candidate) === kindOf(child));
    if (index < 0) {
      parent.insertBefore(document.importNode(child, true), old[0] ?? null);
    } else {
      old.splice(0, index).forEach(passed => passed.remove());
      complete = patch(old.shift()!, child) && complete;
    }
  }
  old.forEach(leftOver => leftOver.remove());
  return complete;
}

function patch(node: Node, wanted: Node): boolean {
  if (node.isEqualNode(wanted)) {
    return true;
  }
  if (!(node instanceof Element && wanted instanceof Element)) {
    node.nodeValue = wanted.nodeValue;
    return true;
  }
  if (isBeingRead(node)) {
    return false;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name !== 'open' && value !== node.getAttribute(name)) {
      if (value === null) {
        node.removeAttribute(name);
      } else {
        node.setAttribute(name, value);
      }
    }
  }
  return patchChildren(node, wanted);
}

/** Returns a key for matching old and new nodes. They have no ids, but each kind has its own style. */
function kindOf(node: Node): string {
  return (
    node.nodeName +
    (node instanceof Element ? (node.getAttribute('class') ?? node.getAttribute('style')) : '')
  );
}

function isBeingRead(element: Element): boolean {
  const selection = document.getSelection();
  const selected =
    element.tagName === 'PRE' && !selection?.isCollapsed && selection?.containsNode(element, true);
  // The log is a reversed column, which is at 0 when it shows its end.
  return selected || element.scrollTop < -1;
}
