"""The verb `stacks`."""

from __future__ import annotations

import json
import textwrap
from datetime import datetime

from ...client.interrupts import interruptible
from ...client.stacks import take_stacks
from ...snapshot import Stacks
from ..dispatch import Command
from ..output.listing import stacks_as_json
from ..session import Session

_MOST_LINES = 20  # of groups, without --full
_SAY_SO_AFTER = 4  # seconds


def run_stacks(session: Session, command: Command) -> None:
    handle, said = session.find_one(command.words), False

    def tick(waited: float) -> None:
        nonlocal said
        if waited > _SAY_SO_AFTER and not said and not command.flags.get("json"):
            session.screen.progress("Waiting for the nodes to answer…")
            said = True

    try:
        with interruptible(handle):
            stacks = take_stacks(handle, tick)
    finally:
        if said:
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
