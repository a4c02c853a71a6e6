"""Implements `upload`, and `download` from an object store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ... import storage
from ...client import transfers
from ...errors import Interrupted, Refused
from ...spec.values import format_size
from ...storage import Location, Progress, Transferred
from ...wording import counted
from ..parsing.arguments import Command
from ..session import Session


def run_upload(session: Session, command: Command) -> None:
    if len(command.words) != 2:
        raise Refused(f"Give a path and a URI, as in `{session.command} upload images gs://BUCKET/images`.")
    given, uri = map(str, command.words)
    path = Path(given).expanduser()
    missing = None if given and path.exists() else f"There is no {given} on this machine. Check the path."
    Refused.raise_for(filter(None, [missing, storage.problem_with(uri)]))
    location = Location(uri)
    if not path.is_dir() and (uri.endswith("/") or not location.key):
        location /= path.name
    with _reporting(session, "Uploading") as progress:
        done = transfers.run("upload", location, path, progress)
    print(_summary(done, "Uploaded", f"to {location}"))


def download(session: Session, command: Command) -> None:
    uri, *others = map(str, command.words)
    surplus = f"download takes one URI, and has no use for `{others[0]}`. Use --to DIR." if others else None
    Refused.raise_for(filter(None, [surplus, storage.problem_with(uri)]))
    location = Location(uri)
    folder = Path(command.flags["to"]).expanduser() if "to" in command.flags else None
    with _reporting(session, "Downloading") as progress:
        done = transfers.run("download", location, folder, progress)
    for taken, used in done.beside.items():
        print(f"{taken} is taken, so the store's file is {used}.")
    print(_summary(done, "Downloaded", f"to {folder or location.name}"))


@contextlib.contextmanager
def _reporting(session: Session, activity: str) -> Iterator[Progress]:
    try:
        yield session.byte_progress(activity, show_end=True)
    except KeyboardInterrupt:
        raise Interrupted("Stopped. Run it again to go on: whole files are not copied twice.") from None
    finally:
        session.screen.progress("")


def _summary(done: Transferred, verb: str, where: str) -> str:
    copied = f"{verb} {counted(done.copied, 'file')} ({format_size(done.bytes)}) {where}."
    skipped = f" {done.skipped} {'was' if done.skipped == 1 else 'were'} there already."
    return copied + skipped if done.skipped else copied
