"""What is written down about checkpoints. It may come from a bucket or a cluster, so all is checked."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

FILES = "files"  # contents, by digest
INDEX = "index.json"  # of a checkpoint in a bundle
# A node's parts that have no number:
INHERITED, PRESENT, BEGUN, LAST = "inherited.json", "present.json", "begun.json", "last.json"
PART_PATH = re.compile(r"(\d+)-(\d+)/(\d+|inherited|present|begun|last)\.json")  # within `out/checkpoints`
DIGEST = "[0-9a-f]{64}"
# Left out while empty. The retry of a job from an earlier release runs that release's agent, without them.
_LATER_FIELDS = ("without", "saves")


class FileEntry(NamedTuple):
    """A file, or with `link` a link."""

    digest: str
    size: int
    mtime_ns: int
    mode: int
    link: str
    node: int  # that wrote it

    def describes(self, path: Path) -> bool:
        """Going by size and time."""
        try:
            if path.is_symlink():
                return str(path.readlink()) == self.link
            facts = path.stat()
            return not self.link and (self.size, self.mtime_ns) == (facts.st_size, facts.st_mtime_ns)
        except OSError:
            return False


Entries = dict[str, FileEntry]  # by path within the folder


class CheckpointPart(NamedTuple):
    """One node's folder at one moment, against what the node started with."""

    time: float
    changed: Entries
    kept: Entries  # only node 0 lists these
    deleted: list[str]
    nodes: list[int]  # of a generation: all that have a part in it. Of a last part: those that must too.
    resumed: bool = False  # the node started with a checkpoint
    # Of a last part. finished: its ranks ran to their end. stopped: they saved, and left early. paused: they
    # were ended after a commit. doubtful: a save may have been under way. torn: a file may be cut short.
    ending: str = ""
    unsealed: tuple[str, ...] = ()  # names that the node has written, of which this part keeps nothing
    without: tuple[int, ...] = ()  # of a generation: the nodes that had written nothing by then
    saves: int = 0  # of a last part: how many the node has made in this attempt

    @property
    def whole(self) -> bool:
        return self.ending in ("finished", "stopped", "paused")

    @property
    def entries(self) -> Entries:
        return {**self.kept, **self.changed}

    def to_json(self) -> bytes:
        fields = self._asdict().items()
        return json.dumps({key: each for key, each in fields if each or key not in _LATER_FIELDS}).encode()

    @classmethod
    def parse(cls, text: bytes) -> CheckpointPart | None:
        """None for one that is cut short, or otherwise damaged."""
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
    """Of a checkpoint as a bundle holds it."""
    try:
        return CheckpointPart.parse((packed / INDEX).read_bytes())
    except FileNotFoundError:
        return None


def digest_of(path: Path) -> str:
    import hashlib  # loads OpenSSL, which a job without checkpoints can do without

    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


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
    if folders_above(entries) & entries.keys():  # it would be written through a link
        raise ValueError("a file within a file")
    return entries
