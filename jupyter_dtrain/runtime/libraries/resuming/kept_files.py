"""Links a library's checkpoints into `checkpoint_dir()`, and puts them back where the library had them.

Each attempt has other paths, so a file is *named* by the key of the folder that it is in, and its path there.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from ...checkpoints.records import KEPT_FILES
from ...system.files import copy_file, files_under, link_or_copy

Listing = dict[str, str]  # the stamp of each file, by its name


class KeptFiles:
    """Holds one training's checkpoint files in `checkpoint_dir()`, and knows where the library has them."""

    def __init__(self, training: Path, folders: Mapping[str, str]) -> None:
        """Takes the training's folder in `checkpoint_dir()`, and the library's folders by key."""
        self._training, self.root = training, training / KEPT_FILES
        self._folders = {key: Path(os.path.realpath(path)) for key, path in folders.items()}

    def name_of(self, path: str) -> str:
        """Returns a path's name, with the key of the innermost folder that holds it."""
        real = Path(os.path.realpath(Path(path).parent), Path(path).name)  # the file itself may be a link
        keys = [key for key, folder in self._folders.items() if folder in real.parents]
        key = max(keys, key=lambda key: len(self._folders[key].parts))
        return f"{key}/{real.relative_to(self._folders[key])}"

    def path_of(self, name: str) -> Path | None:
        """Returns the present path for a name, or None if this attempt has no folder with its key."""
        key, _, rest = name.partition("/")
        return self._folders[key] / rest if key in self._folders else None

    def exists(self, name: str) -> bool:
        return bool((path := self.path_of(name)) and os.path.lexists(path))

    def listing(self, names: Iterable[str]) -> Listing:
        """Returns this node's files of these checkpoints, each of which is a file or a folder."""
        return {
            str(name / file.relative_to(path)): _stamp(file)
            for name in names
            if (path := self.path_of(name))
            for file in _files_at(path)
        }

    def keep(self, listings: Sequence[Listing], node: int) -> None:
        """Makes the kept files match the listings. A file that several nodes have is kept by the lowest."""
        owners = _owners(listings)
        for file in list(files_under(self.root)):
            if (name := str(file.relative_to(self.root))) not in owners:
                file.unlink()
                with contextlib.suppress(OSError):
                    os.removedirs(file.parent)
        for name, owner in owners.items():
            if owner == node and (path := self.path_of(name)):
                _put(path, self.root / name, by_link=True)
            elif _stamp(self.root / name) not in ("", listings[owner][name]):
                (self.root / name).unlink()

    def put_back(self, listings: Sequence[Listing], node: int, nodes: int) -> None:
        """Gives the node the files that it had. There may now be fewer nodes, or more."""
        owners, times = _owners(listings), {}
        for name in {name for listing in listings[node::nodes] or listings[:1] for name in listing}:
            if path := self.path_of(name):
                # A new link changes a file's status, and this node would then commit another node's file.
                _put(self.root / name, path, by_link=owners[name] % nodes == node)
                times[path.parent] = path.lstat().st_mtime
        for folder in times.keys() - self._folders.values():  # `Trainer` deletes the oldest folder first
            os.utime(folder, (times[folder], times[folder]))

    def are_intact(self, listings: Sequence[Listing]) -> bool:
        """Tells whether every listed file is kept, and unchanged."""
        return all(_stamp(self.root / name) == listings[at][name] for name, at in _owners(listings).items())

    def release(self, path: str) -> None:
        """Removes the files at `path` that any training keeps, so that no save overwrites a kept one."""
        if files := list(_files_at(Path(path))):
            kept = set(map(_inode, files_under(self._training.parent)))
            for file in files:
                if _inode(file) in kept:
                    file.unlink(missing_ok=True)

    def remove(self, names: Collection[str]) -> None:
        """Removes these checkpoints from where the library saved them."""
        for path in filter(None, map(self.path_of, names)):
            shutil.rmtree(path, ignore_errors=True)


def _owners(listings: Sequence[Listing]) -> dict[str, int]:
    """Returns for each file's name the lowest node that has the file."""
    return {name: node for node in reversed(range(len(listings))) for name in listings[node]}


def _files_at(path: Path) -> Iterable[Path]:
    if path.is_dir() and not path.is_symlink():
        return files_under(path)
    return [path] if os.path.lexists(path) else []


def _inode(file: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):  # on a shared disk, another node may have removed it
        facts = file.lstat()
        return facts.st_dev, facts.st_ino
    return None


def _stamp(file: Path) -> str:
    """Returns a text that changes with the file and stays the same in a copy, or "" if there is no file."""
    if file.is_symlink():
        return f"link to {file.readlink()}"
    return f"{file.stat().st_size} bytes at {file.stat().st_mtime_ns}" if file.is_file() else ""


def _put(source: Path, target: Path, *, by_link: bool) -> None:
    """Makes `target` a link to `source` or a copy of it, in one step, unless the two are already alike."""
    if _stamp(source) == _stamp(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{os.urandom(4).hex()}.draft")  # nodes may share the disk
    if source.is_symlink():
        draft.symlink_to(source.readlink())
    else:
        (link_or_copy if by_link else copy_file)(source, draft)
    draft.replace(target)
