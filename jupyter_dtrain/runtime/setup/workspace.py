"""Creates the folder that a node's ranks run in, and collects the files that they wrote."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..checkpoints.records import TRAININGS, entries_in, unpack
from ..graph.rebasing import replace_paths
from ..protocol.folder_notes import NOTES, FolderNotes
from ..protocol.launch import CHECKPOINTS, ROOT
from ..protocol.manifest import read_manifest
from ..protocol.output_paths import OUTPUT_NAME, redirected
from ..system.files import copy_file, files_under, make_writable, write_atomically
from . import rank_folders

ABOVE = "_parent"  # stands for ".." in the names of artifacts

_MOST_FILES = 1_000_000  # the most files that are checked under one path


class Workspace:
    def __init__(self, bundle: Path, folder: Path, data: Iterable[str] = ()) -> None:
        manifest = read_manifest(bundle)
        self._shipped = bundle / "files"
        self._work = folder / "work"
        # Two levels down, so that a write to "../x" is kept too and can't hit the job's own records.
        self.root = folder / ROOT
        self.cwd = Path(os.path.normpath(self.root / manifest["cwd"]))
        self.import_path = [os.path.normpath(self.root / entry) for entry in manifest["path"]]
        # A wheel or an object store keeps no empty folder.
        self._folders = [self.root / name for name in manifest["folders"]]
        # If the job has paths into the kernel's output folder, it writes to the same place, which comes back.
        self._output_returns = manifest.get("names_output", False)
        self.output = self.cwd / OUTPUT_NAME if self._output_returns else folder / "output"
        self.shipped_env: dict[str, str] = {
            name: redirected(str(self.output), value, manifest.get("outputs_in_env", ()))
            for name, value in manifest["env"].items()
        }
        self.checkpoints, self._packed = self.output / CHECKPOINTS, bundle / CHECKPOINTS
        if any(str(self.checkpoints) in value for value in self.shipped_env.values()):
            self._folders.append(self.checkpoints)
        self.copies = folder / "data"  # the folder for copies of --data
        self._data_links = {self.place_of(path) for path in data}
        self._folder = folder
        self._literals = {text: f"{self.cwd}{rest}" for text, rest in manifest.get("literals", {}).items()}
        self._with_literals = [self.root / name for name in manifest.get("with_literals", ())]
        self._started_at: int | None = None
        self._notes: FolderNotes | None = None
        self._repeats = False  # all of the node's ranks repeat rank 0, which is on another node

    def place_of(self, path: str) -> Path:
        return Path(os.path.normpath(self.cwd / path))

    def holds(self, place: Path) -> bool:
        return self._work in place.parents

    def create(self) -> None:
        if self._shipped.is_dir():
            shutil.copytree(self._shipped, self.root, copy_function=copy_file, dirs_exist_ok=True)
        for path in self._with_literals:
            content = self._rebased(path)
            path.unlink()  # the file may be read-only
            path.write_bytes(content)
            shutil.copymode(self._original(path), path)
        if entries_in(self._packed):  # a packed checkpoint replaces the one shipped from the kernel
            shutil.rmtree(self.checkpoints, ignore_errors=True)
        unpack(self._packed, self.checkpoints)
        for folder in (self.cwd, self.output, *self._folders):
            folder.mkdir(parents=True, exist_ok=True)

    def copy_for(self, ranks: range) -> None:
        """Gives each of these ranks of a distributed job, except rank 0, its own copy of the folders."""
        self._repeats = 0 not in ranks
        rank_folders.create(self._folder, ranks, self.checkpoints)
        for rank, path in itertools.product(filter(None, ranks), self._with_literals):
            if (copy := Path(self.in_copy(rank, str(path)))).is_file():
                places = {str(self.cwd): self.in_copy(rank, str(self.cwd))}
                write_atomically(copy, replace_paths(path.read_bytes(), places), path.stat().st_mode)

    def in_copy(self, rank: int, text: str) -> str:
        """Returns the text with its paths into the node's folders replaced by those into the rank's copy."""
        return rank_folders.moved(text, self._folder, rank_folders.folder_of(rank, self._folder))

    def note_start(self, env: Mapping[str, str]) -> None:
        """Marks the moment after which any change to a file counts as the code's."""
        self._home = Path(env.get("HOME") or os.path.expanduser("~"))
        self._notes = FolderNotes(self._work, self.cwd)
        (self._folder / "started").touch()
        self._started_at = (self._folder / "started").stat().st_ctime_ns

    def written(self) -> dict[Path, Path]:
        """Returns the new and changed files, by the names that `collect` gives them."""
        if self._has_only_repeated():
            return {}
        in_output = set(files_under(self.output))
        own = (path for path in in_output if not path.is_relative_to(self.checkpoints / TRAININGS))
        found = {"output" / self._name_of(path): path for path in own if not self._is_unchanged(path)}
        for name, entry in entries_in(self._packed).items():
            if entry.describes(self.checkpoints / name):
                found.pop(Path("output", CHECKPOINTS, name), None)
        for path in files_under(self._work):
            if path not in self._data_links and path not in in_output and not self._is_unchanged(path):
                found["work" / self._name_of(path)] = path
        return found

    def collect(self, into: Path, stored: Iterable[str] = (), elsewhere: Iterable[str] = ()) -> None:
        """Moves new and changed files to `into`, under `output`, `work` and `elsewhere`, and cleans up.

        It leaves out the checkpoint files named in `stored`, which the checkpoint store already has.
        """
        left_out = {Path("output", CHECKPOINTS, name) for name in stored}
        for folder in (self._work, self.output, self._folder / rank_folders.COPIES):
            make_writable(folder)
        written = self.written()
        self._write_notes(into / NOTES, written.values())
        for name, path in self._written_elsewhere(elsewhere):
            with contextlib.suppress(OSError):  # the file can't be read, or has gone
                (into / "elsewhere" / name).parent.mkdir(parents=True, exist_ok=True)
                copy_file(path, into / "elsewhere" / name)
        for name, path in written.items():
            if name in left_out and not path.is_symlink():
                continue
            self._make_relative(path)
            kept = into / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(str(path), kept)
        for folder in (self._work, self.output, self.copies, self._folder / rank_folders.COPIES):
            shutil.rmtree(folder, ignore_errors=True)

    def _has_only_repeated(self) -> bool:
        return self._repeats and not (self._folder / rank_folders.REJOINED).exists()

    def _write_notes(self, file: Path, written: Iterable[Path]) -> None:
        work = {path for path in written if self.holds(path)}
        notes = self._notes.describe(work, lambda path: str(self._name_in_cwd(path))) if self._notes else {}
        if self._output_returns:
            notes["output"] = OUTPUT_NAME
        if any(notes.values()):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(notes), encoding="utf-8")

    def _written_elsewhere(self, patterns: Iterable[str]) -> Iterator[tuple[Path, Path]]:
        if self._started_at is None or self._has_only_repeated():
            return
        with contextlib.suppress(OSError):
            for link in self._data_links:
                copy = link.resolve()
                for path in changed_since(copy, self._started_at) if copy.is_relative_to(self.copies) else ():
                    name = self._name_of(link) if self.holds(link) else Path("_root", *link.parts[1:])
                    yield name / path.relative_to(copy), path
            yield from written_elsewhere(patterns, self._started_at, self._folder, self._home)

    def _name_of(self, path: Path) -> Path:
        """Returns the path's name among the artifacts."""
        if path.is_relative_to(self.output):
            return path.relative_to(self.output)
        return self._name_in_cwd(path)

    def _name_in_cwd(self, path: Path) -> Path:
        return Path(
            *(ABOVE if part == ".." else part for part in Path(os.path.relpath(path, self.cwd)).parts)
        )

    def _make_relative(self, link: Path) -> None:
        """Makes a link into the job's folders relative, so that it does not dangle once it is moved."""
        if link.is_symlink() and (
            self.holds(target := link.readlink()) or target.is_relative_to(self.output)
        ):
            link.unlink()
            link.symlink_to(os.path.relpath("/" / self._name_of(target), "/" / self._name_of(link).parent))

    def _is_unchanged(self, path: Path) -> bool:
        try:
            now, then = path.lstat(), self._original(path).lstat()
        except (ValueError, OSError):
            return False
        if path in self._with_literals and path.is_file():
            return path.read_bytes() == self._rebased(path)
        return (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)

    def _rebased(self, path: Path) -> bytes:
        return replace_paths(self._original(path).read_bytes(), self._literals)

    def _original(self, path: Path) -> Path:
        return self._shipped / path.relative_to(self.root)


def written_elsewhere(
    patterns: Iterable[str], since: int, own: Path, home: Path
) -> Iterator[tuple[Path, Path]]:
    """Yields the artifact name and the path of each file that the job wrote outside `own`, its folder."""
    for pattern in patterns:
        parts = (f"{home}{pattern[1:]}" if pattern.startswith("~") else pattern).split("*")
        for match in map(Path, glob.iglob("*".join(map(glob.escape, parts)))):
            if not own.is_relative_to(match) and not home.is_relative_to(match):
                for path in changed_since(match, since):
                    is_at_home = pattern.startswith("~") and path.is_relative_to(home)
                    base, top = ("_home", home) if is_at_home else ("_root", Path(path.parts[0]))
                    yield base / path.relative_to(top), path


def changed_since(place: Path, since: int) -> Iterator[Path]:
    """Yields the files at or under `place` that were changed after `since`, by their disk's clock."""
    for path in itertools.islice(files_under(place), _MOST_FILES) if place.is_dir() else [place]:
        if not path.is_symlink() and path.is_file() and path.stat().st_ctime_ns > since:
            yield path
