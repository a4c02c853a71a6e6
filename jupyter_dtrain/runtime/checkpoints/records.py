"""Reads the stored records of checkpoints, and turns them back into files.

Records may come from a bucket, so reading checks them. A bundle keeps no times or links, so its checkpoint
is *packed*: an index, and contents named by digest.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..system.files import copy_file

FILES = "files"  # the folder of contents, each named by its digest
INDEX = "index.json"  # lists the files of a checkpoint in a bundle
# The names of a node's parts that belong to no generation:
INHERITED, PRESENT, BEGUN, LAST = "inherited.json", "present.json", "begun.json", "last.json"
PART_PATH = re.compile(r"(\d+)-(\d+)/(\d+|inherited|present|begun|last)\.json")  # within `out/checkpoints`
DIGEST = "[0-9a-f]{64}"
# In `checkpoint_dir()`, a library's checkpoints are at TRAININGS/<training>/KEPT_FILES/<folder>/<path>.
TRAININGS, KEPT_FILES = ".trainings", "files"
_OMITTED_IF_EMPTY = ("without", "saves")  # a retry may run an earlier release's agent, which lacks these


class FileEntry(NamedTuple):
    """Describes a file of a checkpoint, or a symbolic link if `link` is set."""

    digest: str
    size: int
    mtime_ns: int
    mode: int
    link: str
    node: int  # the node that wrote the file

    def describes(self, path: Path) -> bool:
        """Tells whether the file at `path` matches this entry, judging by its size and time."""
        try:
            if path.is_symlink():
                return str(path.readlink()) == self.link
            facts = path.stat()
            return not self.link and (self.size, self.mtime_ns) == (facts.st_size, facts.st_mtime_ns)
        except OSError:
            return False


Entries = dict[str, FileEntry]  # by path within the folder


class CheckpointPart(NamedTuple):
    """Describes one node's checkpoint folder at one moment, relative to what the node started with."""

    time: float
    changed: Entries
    kept: Entries  # unchanged files, which only node 0 lists
    deleted: list[str]
    nodes: list[int]  # the nodes with a part in this generation, or that must also have a last part
    resumed: bool = False  # the node started with a checkpoint
    # In a last part, how the ranks ended. finished: they ran to their end. stopped: they saved and exited
    # early. paused: they were stopped after a commit. doubtful: a save may have been in progress. torn: a
    # file may be cut short.
    ending: str = ""
    unsealed: tuple[str, ...] = ()  # files that the node wrote, but that this part does not keep
    without: tuple[int, ...] = ()  # in a generation: the nodes that had written nothing by then
    saves: int = 0  # in a last part: the number of saves that the node made in this attempt

    @property
    def whole(self) -> bool:
        return self.ending in ("finished", "stopped", "paused")

    @property
    def entries(self) -> Entries:
        return {**self.kept, **self.changed}

    def to_json(self) -> bytes:
        fields = {key: each for key, each in self._asdict().items() if each or key not in _OMITTED_IF_EMPTY}
        return json.dumps(fields).encode()

    @classmethod
    def parse(cls, text: bytes) -> CheckpointPart | None:
        """Returns the part, or None if the text is cut short or otherwise damaged."""
        try:
            part = cls(**json.loads(text))
            return part._replace(
                time=float(part.time),
                changed=_entries(part.changed),
                kept=_entries(part.kept),
                deleted=list(map(str, part.deleted)),
                nodes=list(map(int, part.nodes)),
                unsealed=tuple(map(str, part.unsealed)),
                without=tuple(map(int, part.without)),
                saves=int(part.saves),
            )
        except (ValueError, TypeError, AttributeError):
            return None


def read_index(packed: Path) -> CheckpointPart | None:
    """Returns the index of the checkpoint that is packed in a bundle, or None if there is none."""
    try:
        return CheckpointPart.parse((packed / INDEX).read_bytes())
    except FileNotFoundError:
        return None


def entries_in(packed: Path) -> Entries:
    return index.changed if (index := read_index(packed)) else {}


def unpack(packed: Path, folder: Path) -> None:
    """Restores the packed checkpoint's files into `folder`. Does nothing if there is no checkpoint."""
    for name, entry in entries_in(packed).items():
        (folder / name).unlink(missing_ok=True)  # left over if the platform has restarted this node
        place(entry, packed / FILES / entry.digest, folder / name, copy_file)


def place(entry: FileEntry, content: Path, path: Path, copy: Callable[[Path, Path], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if entry.link:
        path.symlink_to(entry.link)
    else:
        copy(content, path)
        path.chmod(entry.mode & 0o777 | 0o400)
    with contextlib.suppress(NotImplementedError):
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)


def digest_of(path: Path) -> str:
    import hashlib  # loads OpenSSL, which a job without checkpoints does not need

    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def is_for_library(name: str) -> bool:
    """Tells whether a file in `checkpoint_dir()` is kept for a training library, and is not the code's."""
    return name.partition("/")[0] == TRAININGS


def folders_above(names: Iterable[str]) -> set[str]:
    return {str(parent) for name in names for parent in PurePosixPath(name).parents}


def _entries(saved: dict[str, Any]) -> Entries:
    entries = {name: FileEntry(*fields) for name, fields in saved.items()}
    for name, entry in entries.items():
        if (
            [type(field) for field in entry] != [str, int, int, int, str, int]
            or not (entry.link or re.fullmatch(DIGEST, entry.digest))
            or abs(entry.mtime_ns) >= 2**63
            or "\0" in name + entry.link
            or {"", ".", ".."} & set(name.split("/"))
        ):
            raise ValueError(name)
    if folders_above(entries) & entries.keys():  # the inner file would be written through a link
        raise ValueError("a file within a file")
    return entries
