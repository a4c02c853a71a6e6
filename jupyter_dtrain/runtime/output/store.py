"""Defines the store through which output, checkpoints and commands travel, and implements it for a path.

Every remote job has this layout, whether its store is a path, a bucket or a folder on a cluster's head:

streams/<stream>                 marks a stream of events, so that nobody has to list all events
events/<stream>/<number>.jsonl   pieces of whole lines, each written once
results/, artifacts/<node>/      written when the node ends; with `--sync-every`, artifacts also before
checkpoints/<attempt>-<node>/    written at each commit, and removed once a later commit is safe
ended/<node>                     the agent's exit status, written last, unless the node may be restarted
stop, stack-requests/<name>      commands from the follower, which count by their presence
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ..protocol.launch import STACK_REQUESTS, STOP_FILE

STREAMS, ENDED = "streams", "ended"
# In artifacts/<node>/. Lists the files whose mode or name a store can't hold.
ATTRIBUTES = "notes/attributes.json"

Progress = Callable[[int, int], object]  # takes the bytes done, and the total

_SAFE_NAME = re.compile(r"(/(?!\.\.?(/|$))[^/\0]+)+")
_DRAFT = ".dtrain-{}.part"


class OutputStore(ABC):
    """Names an object in a store, and all objects below that name. `store / name` names a child."""

    @abstractmethod
    def __truediv__(self, name: str) -> OutputStore: ...

    @abstractmethod
    def read(self) -> bytes:
        """Returns the object's content. Raises `FileNotFoundError` if there is no such object."""

    @abstractmethod
    def write(self, content: bytes) -> None: ...

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Returns the sizes of the objects below this name, at any depth, by their relative names."""

    def remove(self) -> None:
        """Removes the object and all below it, if there are any."""
        raise NotImplementedError  # a head's folder is removed whole, by its backend

    def exists(self) -> bool:
        return self.read_if_present() is not None or bool(self.sizes())

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except FileNotFoundError:
            return None

    def upload(self, path: Path, progress: Progress | None = None) -> None:
        """Stores a local file's content as the object."""
        self.write(path.read_bytes())

    def download(self, file: Path) -> None:
        """Copies the object to a local file, which appears whole or not at all."""
        with drafted(file) as draft, draft.open("wb") as stream:
            stream.writelines(self._chunks())

    def download_all(self, folder: Path, names: Collection[str] | None = None) -> None:
        """Copies the objects below this name, or only `names`, into a local folder."""
        from concurrent.futures import ThreadPoolExecutor  # slow to import

        remove_drafts(folder)
        safe = filter(is_safe_name, self.sizes() if names is None else names)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: (self / name).download(folder / name), safe))

    def _chunks(self) -> Iterator[bytes]:
        """Yields the content in parts. Stores override this so that a large object need not fit in memory."""
        yield self.read()


class PathStore(OutputStore):
    """A store in a folder. In a `mounted` bucket files are written in place, since a rename is a copy."""

    def __init__(self, path: Path, *, mounted: bool = False) -> None:
        self.path, self._mounted = path, mounted

    def __truediv__(self, name: str) -> PathStore:
        return PathStore(self.path / name, mounted=self._mounted)

    def __str__(self) -> str:
        return str(self.path)

    def read(self) -> bytes:
        return self.path.read_bytes()

    def write(self, content: bytes) -> None:
        with self._writing() as path:
            path.write_bytes(content)

    def sizes(self) -> dict[str, int]:
        found = {}
        for path in (Path(parent, name) for parent, _, names in os.walk(self.path) for name in names):
            with contextlib.suppress(FileNotFoundError):  # the file has just been removed
                if not path.match(_DRAFT.format("?" * 32)):
                    found[str(path.relative_to(self.path))] = path.stat().st_size
        return found

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    def exists(self) -> bool:
        return self.path.exists()

    def upload(self, path: Path, progress: Progress | None = None) -> None:
        if path.is_dir():
            from ...storage.uploads import walk_following_links

            for file in walk_following_links(path):
                (self / str(file.relative_to(path))).upload(file)
        else:
            with self._writing() as target:
                shutil.copyfile(path, target)

    def download(self, file: Path) -> None:
        PathStore(file).upload(self.path)

    def _writing(self) -> contextlib.AbstractContextManager[Path]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return contextlib.nullcontext(self.path) if self._mounted else drafted(self.path)


def commands_in(store: OutputStore) -> list[str]:
    """Returns the names of the commands that the store holds for a running job."""
    commands = [STOP_FILE] if (store / STOP_FILE).exists() else []
    return commands + [f"{STACK_REQUESTS}/{name}" for name in (store / STACK_REQUESTS).sizes()]


def is_safe_name(name: str) -> bool:
    """Tells whether the name stays inside the folder that it is joined to. Others may write to a store."""
    return bool(_SAFE_NAME.fullmatch(f"/{name}"))


def remove_drafts(folder: Path) -> None:
    """Removes the partial files that a killed download has left."""
    for draft in list(folder.rglob(_DRAFT.format("?" * 32))):
        draft.unlink()


@contextlib.contextmanager
def drafted(file: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `file` if the block succeeds."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(_DRAFT.format(os.urandom(16).hex()))
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
