"""Implements `stacks`, which shows where each rank is."""

from __future__ import annotations

import json
import textwrap
from datetime import datetime

from ...card.public_json import stacks_as_json
from ...client.stacks import take_stacks
from ...snapshot import Stacks
from ..parsing.arguments import Command
from ..session import Session

_MOST_LINES = 20  # the most groups to show without --full
_PROGRESS_AFTER = 4  # seconds


def run_stacks(session: Session, command: Command) -> None:
    handle, showed_progress = session.find_one(command.words), False

    def tick(waited: float) -> None:
        nonlocal showed_progress
        if waited > _PROGRESS_AFTER and not showed_progress and not command.flags.get("json"):
            session.screen.progress("Waiting for the nodes to answer…")
            showed_progress = True

    try:
        with handle.interruptible():
            stacks = take_stacks(handle, tick)
    finally:
        if showed_progress:
            session.screen.progress("")
    if command.flags.get("json"):
        print(json.dumps({"id": handle.id, **stacks_as_json(stacks)}, indent=2))
        return
    if handle.finished:
        taken_at = datetime.fromtimestamp(stacks.taken_at)
        print(f"Job {handle.id} has ended. Its last stacks are of {taken_at:%Y-%m-%d %H:%M:%S}.")
    print(_as_text(stacks, full=command.flags.get("full", False)))


def _as_text(stacks: Stacks, *, full: bool) -> str:
    lines = [stacks.headline]
    odd = [group for group in stacks.groups if group.odd]
    usual = [group for group in stacks.groups if not group.odd]
    shown = stacks.groups if full else [*usual[:_MOST_LINES], *odd[:_MOST_LINES]]
    for group in shown:
        lines.append(f"{group.who}: {group.where}")
        if full and group.frames:
            lines.append(textwrap.indent(group.frames, "    "))
    if hidden := len(stacks.groups) - len(shown):
        lines.append(f"… and {hidden:,} more, which --full shows.")
    return "\n".join(lines)
