"""Formats stacks by cell and line, without our frames, and groups the ranks that are at the same location."""

from __future__ import annotations

import functools
import linecache
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..protocol.launch import Launch
from ..system.log_masking import Masker
from .failures import OUR_FOLDER, FailureDescriber
from .stack_collector import Frame, StackSample

_LONGEST_TEXT, _LONGEST_LINE = 4000, 160
_OUR_STEPS = {
    **dict.fromkeys(("prepare", "initialise", "load"), "starting up"),
    "save_results": "saving the results",
}
_WRAPPER_NAME = re.compile(r"[_<].*|.*wrap.*|inner.*|decorate.*")
_CALL = re.compile(r"(\w+)\(")
# Calls that return only once the other ranks have made them too.
_COLLECTIVE = re.compile(
    r"\b(all_?(reduce|gather|to_?all)|reduce_scatter|broadcast|bcast|(monitored_)?barrier|init_process_group"
    r"|new_group|wait_for_everyone|sync_global_devices|process_allgather)\w*\("
    r"|\b(dist|distributed|comm|world)\.(reduce|gather|scatter|send|recv)\w*\(|\.backward\(",
    re.IGNORECASE,
)
_EXCHANGES = os.path.join(OUR_FOLDER, "runtime", "distribute", "group.py")  # where distributed ranks wait

_MOST_WITH_FRAMES = 12  # the most groups in one event that include their frames


@dataclass(frozen=True)
class StackLocation:
    where: str  # "all_reduce, cell 12 line 9"
    callers: tuple[str, ...] = ()  # the lines of the job's own code that led to `where`, nearest first
    frames: str = ""
    awaits_peers: bool = False


class StackFormatter:
    def __init__(self, bundle: Path, root: Path, masker: Masker) -> None:
        self._label = functools.lru_cache(4096)(FailureDescriber(bundle, root, masker).label)
        self._masker = masker

    def may_be_a_rank(self, threads: Sequence[Sequence[Frame]]) -> bool:
        """Tells whether a child process runs the job's code, and is not a DataLoader's worker."""
        files = {frame.file for thread in threads for frame in thread}
        return any(map(self._label, files)) and not any(file.endswith("/_utils/worker.py") for file in files)

    def of(self, threads: Sequence[Sequence[Frame]]) -> StackLocation:
        """Returns the location of the first thread in the job's own code, or else of the main thread."""
        chosen, *others = [each for each in threads if self._own(each)] or threads[:1]
        frames = self._shown(chosen)
        texts = dict.fromkeys(self._text(self._shown(each)) for each in (chosen, *others))
        text = _shorten("\nAnother thread:\n".join(texts))
        if not (own := self._own(frames)):
            return StackLocation(self._masker.mask(_describe_outside_job_code(chosen, frames)), frames=text)
        line, *callers = [f"{self._label(each.file)} line {each.line}" for each in reversed(own)]
        source = self._source(own[-1])
        called = [each.function for each in frames[len(frames) - frames[::-1].index(own[-1]) :]]
        name = _name_of_call(own[-1].function, source, called)
        is_exchanging = any(each.file == _EXCHANGES for each in chosen)
        return StackLocation(
            self._masker.mask(f"{name}, {line}" if name else line),
            tuple(map(self._masker.mask, list(dict.fromkeys(callers))[:8])),
            text,
            is_exchanging or bool(_COLLECTIVE.search("( ".join([source, *called, ""]))),
        )

    def _own(self, frames: Sequence[Frame]) -> list[Frame]:
        return [frame for frame in frames if self._label(frame.file)]

    def _shown(self, frames: Sequence[Frame]) -> list[Frame]:
        start = next((index for index, frame in enumerate(frames) if self._label(frame.file)), 0)
        return [frame for frame in frames[start:] if not _is_internal(frame.file)]

    def _source(self, frame: Frame) -> str:
        return self._masker.mask(linecache.getline(frame.file, frame.line).strip())[:_LONGEST_LINE]

    def _text(self, frames: Sequence[Frame]) -> str:
        lines = []
        for frame in frames:
            label = self._label(frame.file)
            within = "" if frame.function == "<module>" else f", in {frame.function}"
            file = label or re.sub(r".*/(\w+-packages|python\d[\d.t]*)/", "", frame.file)
            lines.append(self._masker.mask(f"{file} line {frame.line}{within}"))
            if label and (source := self._source(frame)):
                lines.append(f"    {source}")
        return "\n".join(lines)


def _is_internal(file: str) -> bool:
    return file.startswith((OUR_FOLDER, "<frozen ")) or file.endswith(("/lib/__main__.py", "/runpy.py"))


def _name_of_call(function: str, source: str, called: Sequence[str]) -> str:
    """Returns the library function that the job's innermost line called, or else the line's own function."""
    written = _CALL.findall(source)
    names = [name for name in called if name in written] or [
        name for name in called if not _WRAPPER_NAME.fullmatch(name)
    ]
    if names:
        return names[0]
    if not function.startswith("<"):
        return function
    return written[0] if len(written) == 1 else ""


def _describe_outside_job_code(all_frames: Sequence[Frame], shown: Sequence[Frame]) -> str:
    for frame in all_frames:
        if frame.file.startswith(OUR_FOLDER) and frame.function in _OUR_STEPS:
            return _OUR_STEPS[frame.function]
    if not shown:
        return "between the job's code and its exit"
    return f"{shown[-1].function}, {os.path.basename(shown[-1].file)} line {shown[-1].line}"


def _shorten(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2 - 2
    return "\n…\n".join([text[:half].rpartition("\n")[0], text[-half:].partition("\n")[2]])


def group_by_location(
    launch: Launch, pids: Mapping[int, int], samples: Mapping[int, StackSample], formatter: StackFormatter
) -> dict[str, Any]:
    """Returns the fields of a node's `stacks` event. `pids` has the pid of each running rank."""
    ranks = {pid: rank for rank, pid in pids.items()}
    groups: dict[object, dict[str, Any]] = {}
    for pid, sample in {**{pid: StackSample(problem="is starting up") for pid in ranks}, **samples}.items():
        if sample.rank is not None:
            noun, number = "rank", sample.rank
        elif pid in ranks:
            noun, number = "node" if launch.spawns_ranks else "rank", ranks[pid]
        elif launch.spawns_ranks and formatter.may_be_a_rank(sample.threads):
            noun, number = "process", pid
        else:
            continue
        location = formatter.of(sample.threads) if sample.threads else StackLocation(sample.problem)
        empty = {**asdict(location), "noun": noun, "members": [], "moving": 0, "seen": bool(sample.threads)}
        group = groups.setdefault((noun, location.where, location.callers), empty)
        group["members"].append(number)
        group["moving"] += sample.moving
    for group in list(groups.values())[_MOST_WITH_FRAMES:]:
        group["frames"] = ""
    world_size = max((sample.world_size for sample in samples.values()), default=0)
    return {"groups": list(groups.values()), "world_size": world_size}
