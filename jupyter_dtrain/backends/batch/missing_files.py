"""Checks that every file of a job's nodes has reached staging. A mount may upload after its node ends."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...runtime.output.dir_sync import checksum_of
from ...runtime.output.store import ENDED
from ...runtime.protocol.events import Event, EventReader, EventWriter, origin_of, parse, streams_in
from ...runtime.protocol.launch import Launch
from ..base import AttemptPaths
from ..downloader import OutputDownloader
from ..staging import Staging

_OWN_INCARNATION = 999_999  # names the follower's stream, which no node's restart can reach
_MOST_NAMED = 3


def fetch_files(
    paths: AttemptPaths, staging: Staging, succeeded: bool, defer_checkpoint: bool = False
) -> dict[int, list[str]]:
    """Fetches the files of a finished job, and returns, by node, the names of those that are still missing.

    A node's last event lists its files. A node that was lost has no such event, so its files are not awaited.
    """
    last = {node: _last_event(stream) for node, stream in _latest_streams(paths).items()}
    folders = {name.partition("/")[0] for event in filter(None, last.values()) for name in _files(event)}
    sizes = {f"{top}/{name}": size for top in folders for name, size in (staging.out / top).sizes().items()}
    # Download after listing, so that every listed file is fetched.
    OutputDownloader(staging.out, paths.out).fetch_files(staging.out if defer_checkpoint else None)
    silent = {node for node in range(len(Launch.read(paths.launch).nodes)) if not last.get(node)}
    if silent and not succeeded:
        silent &= {int(name) for name in (staging.out / ENDED).sizes() if name.isdecimal()}
    found = {node: sorted(_missing(paths.out, _files(event), sizes)) for node, event in last.items() if event}
    found |= {node: ["the end of its log"] for node in silent}
    return {node: names for node, names in sorted(found.items()) if names}


def was_reported(paths: AttemptPaths) -> bool:
    """Tells whether `report_lost` has been called for this attempt, by any follower."""
    return any(paths.out.glob(f"events/{paths.attempt}-*-{_OWN_INCARNATION}/*.jsonl"))


def describe(missing: Mapping[int, list[str]]) -> str:
    names = [f"{name} (node {node})" for node, names in missing.items() for name in names]
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def report_lost(
    paths: AttemptPaths, staging: Staging, missing: Mapping[int, list[str]], succeeded: bool
) -> None:
    """Records the missing files in the job's events. A job that has lost output has not succeeded."""
    node, summary = min(missing), f"some output never reached {staging.out}: {describe(missing)}"
    events = EventWriter(paths.out, node, paths.attempt, _OWN_INCARNATION)
    if succeeded:
        hint = (
            "The code ran to its end, and `download` has the rest. Check that the bucket can be written to."
        )
        # Events are read in the order of their times, and the nodes' clocks may be ahead of ours.
        now = max(
            time.time(), max((each["time"] for each in EventReader(paths.out).read()), default=0) + 0.01
        )
        events.write("failure", summary=summary, hint=hint, time=now)
        events.write("node", state="ended", succeeded=False, time=now)
    else:
        events.write("warning", text=f"{summary[0].upper()}{summary[1:]}.")
    events.close()


def _latest_streams(paths: AttemptPaths) -> dict[int, Path]:
    names = [name for name in streams_in(paths.out) if name.startswith(f"{paths.attempt}-")]
    ordered = sorted(names, key=lambda name: int(name.rpartition("-")[2]))
    return {origin_of(name)["node"]: paths.out / "events" / name for name in ordered}


def _last_event(stream: Path) -> Event | None:
    for segment in sorted(stream.glob("*.jsonl"), reverse=True):
        lines = (line for line in segment.read_bytes().splitlines() if b'"ended"' in line)
        for event in filter(None, map(parse, lines)):
            if event["kind"] == "node" and event["state"] == "ended":
                return event
    return None


def _files(event: Event) -> dict[str, list[int]]:
    return dict(event.get("files", {}))


def _missing(out: Path, listed: Mapping[str, list[int]], sizes: Mapping[str, int]) -> Iterator[str]:
    for name, (size, *checksum) in listed.items():
        is_stale = checksum and (out / name).is_file() and checksum != [checksum_of(out / name)]
        if is_stale or sizes.get(name) != size:
            yield name
