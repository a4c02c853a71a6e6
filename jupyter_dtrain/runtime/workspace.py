"""The folder that a node's ranks run in, and the gathering of what they wrote there."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

ABOVE = "_parent"  # stands for ".." in the names of artifacts
ROOT = "work/job/files"  # within a node's folder
_FICLONE = 0x40049409


class Workspace:
    def __init__(self, bundle: Path, folder: Path, data: Iterable[str] = ()) -> None:
        manifest = json.loads((bundle / "manifest.json").read_text(encoding="utf-8"))
        self.shipped_env: dict[str, str] = manifest["env"]
        self._shipped = bundle / "files"
        self._sandbox = folder / "work"
        # Two levels down, so that a write to "../x" is kept too and can't hit the job's own records.
        self.root = folder / ROOT
        self.cwd = Path(os.path.normpath(self.root / manifest["cwd"]))
        self.import_path = [os.path.normpath(self.root / entry) for entry in manifest["path"]]
        # A wheel or an object store keeps no empty folder.
        self._folders = [self.root / name for name in manifest["folders"]]
        self.output = folder / "output"
        self.copies = folder / "data"  # of what --data names
        self._data_links = {self.place_of(path) for path in data}

    def place_of(self, path: str) -> Path:
        return Path(os.path.normpath(self.cwd / path))

    def holds(self, place: Path) -> bool:
        return self._sandbox in place.parents

    def create(self) -> None:
        if self._shipped.is_dir():
            shutil.copytree(self._shipped, self.root, copy_function=copy_file, dirs_exist_ok=True)
        for folder in (self.cwd, self.output, *self._folders):
            folder.mkdir(parents=True, exist_ok=True)

    def written(self) -> dict[Path, Path]:
        """New and changed files, by the names that `collect` gives them."""
        found = {"output" / self._name_of(path): path for path in files_under(self.output)}
        for path in files_under(self._sandbox):
            if path not in self._data_links and not self._as_shipped(path):
                found["work" / self._name_of(path)] = path
        return found

    def collect(self, into: Path) -> None:
        """Move new and changed files to `into`, under `output` and `work`, and clear the rest away."""
        for folder in (self._sandbox, self.output):
            open_up(folder)
        for name, path in self.written().items():
            self._make_relative(path)
            kept = into / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(str(path), kept)
        for folder in (self._sandbox, self.output, self.copies):
            shutil.rmtree(folder, ignore_errors=True)

    def _name_of(self, path: Path) -> Path:
        """Among the artifacts."""
        if path.is_relative_to(self.output):
            return path.relative_to(self.output)
        return Path(
            *(ABOVE if part == ".." else part for part in Path(os.path.relpath(path, self.cwd)).parts)
        )

    def _make_relative(self, link: Path) -> None:
        """`output_dir()` is absolute, so `latest -> output_dir() / "epoch-9"` would dangle once moved."""
        if link.is_symlink() and (
            self.holds(target := link.readlink()) or target.is_relative_to(self.output)
        ):
            link.unlink()
            link.symlink_to(os.path.relpath("/" / self._name_of(target), "/" / self._name_of(link).parent))

    def _as_shipped(self, path: Path) -> bool:
        try:
            now, then = path.lstat(), (self._shipped / path.relative_to(self.root)).lstat()
        except (ValueError, OSError):
            return False
        return (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)


def copy_file(source: str | Path, target: str | Path) -> None:
    """Copy with times and mode, by reflink where the disk can."""
    try:
        with open(source, "rb") as original, open(target, "wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    shutil.copystat(source, target)


def open_up(tree: Path) -> None:
    """A job may leave read-only folders, out of which nothing can be moved or removed."""
    for parent, folders, _ in os.walk(tree):
        for folder in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(stat.S_IRWXU)


def files_under(folder: Path) -> Iterator[Path]:
    """Files and links, such as `latest -> epoch-9`. Links are never followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(parent, name) for name in (*names, *folders)):
            if path.is_symlink() or path.is_file():
                yield path
