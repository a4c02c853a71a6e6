"""Implements the verbs that act on recorded jobs, such as `list`, `logs`, `cancel` and `pull`."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
import textwrap
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from ... import context
from ...card.public_json import as_json, stacks_as_json, sweep_as_json
from ...client import lookup
from ...client.job_handle import JobHandle
from ...client.stacks import take_stacks
from ...client.sweep_handle import SweepHandle
from ...errors import DTrainError, Refused
from ...runtime.output import artifacts
from ...snapshot import Blocker, Snapshot, Stacks, State
from ...store.job_folder import Unreadable
from ...store.store import is_id
from ...store.sweep_folder import remove_empty
from ...wording import counted, listed, table
from ..output.listing import job_table
from ..output.log_printer import LogPrinter
from ..parsing.arguments import Command
from ..session import Session

_MOST_STACKS = 20  # without --full, the most groups to show of the usual stacks, and of the odd ones
_PROGRESS_AFTER = 4  # seconds to wait for stacks before showing a progress line


def run_list(session: Session, command: Command) -> None:
    snapshots = _all_jobs(session)
    if command.flags.get("json"):
        print(json.dumps([as_json(snapshot) for snapshot in snapshots], indent=2))
    else:
        print(job_table(snapshots) if snapshots else "There are no jobs yet.")


def run_status(session: Session, command: Command) -> None:
    handle = session.find_any(*command.words)
    if not command.flags.get("json"):
        session.screen.show(handle)
        if isinstance(handle, JobHandle) and (details := handle.snapshot(figures=False).details):
            print(table(details))
    elif isinstance(handle, SweepHandle):
        print(json.dumps(sweep_as_json(handle.snapshot()), indent=2))
    else:
        print(json.dumps(as_json(handle.snapshot(figures=False), detailed=True), indent=2))


def run_logs(session: Session, command: Command) -> None:
    handle = session.find(*command.words)
    printer = LogPrinter(handle, command.flags.get("rank"))
    if command.flags.get("follow"):
        with handle.interruptible():
            handle.await_end(tick=printer.print_new)
    printer.print_new()


def run_attach(session: Session, command: Command) -> None:
    handle = session.find_any(*command.words)
    if isinstance(handle, SweepHandle) and context.shows_background_updates():
        session.screen.show(handle)
        return
    if isinstance(handle, SweepHandle) or not session.pulls:
        session.wait(handle)
        return
    # The kernel's own values may be later work, so only an explicit `pull` replaces them.
    pending = session.pulls.adopt(handle)
    record = handle.folder.record
    if not (pending and pending.originals):
        names = record.pull or handle.snapshot(figures=False).kept
        if taken := [name for name in names if name in session.namespace]:
            print(f"To replace {listed(taken)} with the job's: %dtrain pull {handle.id}", file=sys.stderr)
    if context.shows_background_updates():
        session.show(handle)
    else:
        session.wait(handle)


def run_wait(session: Session, command: Command) -> None:
    session.wait(session.find_any(*command.words), timeout=command.flags.get("timeout"))


def run_stacks(session: Session, command: Command) -> None:
    handle, showed_progress = session.find(*command.words), False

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
    print(_stacks_as_text(stacks, full=command.flags.get("full", False)))


def _stacks_as_text(stacks: Stacks, *, full: bool) -> str:
    lines = [stacks.headline]
    odd = [group for group in stacks.groups if group.odd]
    usual = [group for group in stacks.groups if not group.odd]
    shown = stacks.groups if full else [*usual[:_MOST_STACKS], *odd[:_MOST_STACKS]]
    for group in shown:
        lines.append(f"{group.who}: {group.where}")
        if full and group.frames:
            lines.append(textwrap.indent(group.frames, "    "))
    if hidden := len(stacks.groups) - len(shown):
        lines.append(f"… and {hidden:,} more, which --full shows.")
    return "\n".join(lines)


def run_cancel(session: Session, command: Command) -> None:
    # Request every cancel before waiting for any, since each may take minutes.
    asked = [(handle, handle.request_cancel()) for handle in _named_jobs(session, command, "cancel")]
    for handle, alive in asked:
        with handle.interruptible():
            handle.await_end(tick=functools.partial(_show_lost_contact, session, handle))
        session.screen.progress("")
        state = handle.snapshot(figures=False).state
        stopped = alive and (state == State.CANCELLED or isinstance(handle, SweepHandle))
        print(f"{handle.title} is cancelled." if stopped else f"{handle.title} had already ended: {state}.")
    _mention_older_jobs(session, command, "cancel", lambda other: not other.finished)


def _show_lost_contact(session: Session, handle: JobHandle | SweepHandle) -> None:
    jobs = handle.snapshot().trials if isinstance(handle, SweepHandle) else [handle.snapshot(figures=False)]
    if lost := next((job for job in jobs if job.blocker == Blocker.LOST_CONTACT), None):
        session.screen.progress(f"Still trying to cancel job {lost.id}: {lost.activity.splitlines()[0]}")


def run_delete(session: Session, command: Command) -> None:
    if (age := command.flags.get("older_than")) is None:
        handles = _named_jobs(session, command, "delete")
    elif command.words:
        raise Refused("Name jobs or give --older-than, not both.")
    else:
        limit = time.time() - age
        handles = [
            session.find(job.id) for job in _all_jobs(session) if job.ended_at and job.ended_at <= limit
        ]
        if not handles:
            print("No job ended that long ago.")
    problems = []
    for handle in handles:
        try:
            for model in handle.delete(models=command.flags.get("model", False)):
                print(f"Deleted the model {model}.")
            print(f"Deleted {handle.title.lower()}.")
        except DTrainError as error:
            problems.append(str(error))
    remove_empty(session.store)
    Refused.raise_for(problems)
    _mention_older_jobs(session, command, "delete", lambda other: True)


def _mention_older_jobs(
    session: Session, command: Command, verb: str, applies: Callable[[JobHandle | SweepHandle], bool]
) -> None:
    """Lists the older jobs that a verb skipped, since a name stands only for the newest job with it."""
    for name in dict.fromkeys(word for word in command.words if isinstance(word, str)):
        if left := [other.id for other in lookup.all_named(session.store, name) if applies(other)]:
            again = f"{session.command} {verb} {' '.join(left)}"
            print(
                f"Left {counted(len(left), 'older job')} named {name}. "
                f"To {verb} {'it' if len(left) == 1 else 'them'} too: {again}"
            )


def run_pull(session: Session, command: Command) -> None:
    if not session.pulls:
        raise Refused(
            "pull binds variables in a kernel: type %dtrain pull there. For files, use dtrain download."
        )
    handle, words = _job_and_names(session, command)
    names = [name for word in words for name in re.split(r"[,\s]+", word) if name]
    print(session.pulls.pull(handle, names))


def run_register(session: Session, command: Command) -> None:
    _require_name(session, command, "register")
    print(f"Registered {session.find(*command.words).register(command.flags)}")


def run_download(session: Session, command: Command) -> None:
    if command.words and "://" in str(command.words[0]):
        from . import transfer

        transfer.download(session, command)
        return
    handle = session.find(*command.words)
    if not handle.snapshot(figures=False).artifact_count and handle.finished:
        print(f"Job {handle.id} wrote no files.")
        return
    to = Path(command.flags.get("to", handle.id)).expanduser()
    done = handle.download(to)
    print(*artifacts.describe(done, to), f"Downloaded {counted(len(done.placed), 'file')} to {to}.", sep="\n")


def _all_jobs(session: Session) -> list[Snapshot]:
    def report(error: Unreadable) -> None:
        print(error, file=sys.stderr)

    found = []
    for folder in session.store.newest_first(on_unreadable=report):
        try:
            found.append(JobHandle(session.store, folder).snapshot(figures=False))
        except Unreadable as error:
            report(error)
    if session.backend_config:
        from ...client import remote_jobs

        found += remote_jobs.snapshots(session.store, session.backend_config)
    return sorted(found, key=lambda job: -job.submitted_at)


def _named_jobs(session: Session, command: Command, verb: str) -> list[JobHandle | SweepHandle]:
    _require_name(session, command, verb)
    return [session.find_any(word) for word in command.words] or [session.find_any()]


def _require_name(session: Session, command: Command, verb: str) -> None:
    # `%dtrain delete {failed_jobs}`, when there are none, must not fall back on the latest job.
    if not command.words and (command.dropped or not session.pulls):
        cause = "An expansion is None or empty. " * command.dropped
        raise Refused(
            f"{cause}Say which job to {verb}, as in `{session.command} {verb} last`. "
            f"`{session.command} list` shows them all."
        )


def _job_and_names(session: Session, command: Command) -> tuple[JobHandle, list[str]]:
    """Returns the job and the variables that `pull`'s words name.

    The first word is a variable if the latest job has such a variable, or if no job has that name.
    """
    words = command.words
    first = str(words[0]).split(",")[0] if words else ""
    with contextlib.suppress(DTrainError):
        latest = session.find()
        if first in (*latest.folder.record.pull, *(latest.variables() if latest.finished else ())):
            return latest, [str(word) for word in words]
    try:
        return session.find(*words[:1]), [str(word) for word in words[1:]]
    except lookup.NotFound:
        if not first.isidentifier() or is_id(first):
            raise
        return session.find(), [str(word) for word in words]
