"""Chooses the files that travel: local modules, --include's paths, and paths that code or values name."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ...runtime.graph.rebasing import path_under, rebasable, split_url
from ...runtime.graph.value_paths import Secrets
from ...runtime.system import databases
from ..findings import Findings
from ..programs import Options
from . import config_files

_CREDENTIALS = re.compile(
    r"(^|/)(\.(ssh|aws|azure|gnupg|kube|oci|docker|config)/|\.env(\.[^/]*)?$|[._]netrc$"
    r"|\.(pgpass|pypirc|npmrc|git-credentials)$"
    r"|id_(rsa|dsa|ecdsa|ed25519)[^/]*$|kaggle\.json$|kubeconfig$"
    r"|(\w+[-_])?(token|api[-_]?key|passwords?)(\.txt|\.json)?$"
    r"|[^/]*(credential|secret|service[-_]?account)[^/.]*(\.(json|ya?ml|toml|ini|cfg|txt|csv))?$"
    r"|[^/]*\.(pem|key|p12|pfx|jks|env)$)",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n)+[\w+/]{20}")
_MEDIA = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp", ".wav", ".flac", ".mp3", ".mp4", ".npy", ".npz")
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[\w*]+)*(:[\w./-]+)?")
_NUMBERED_FILE = re.compile(r"\w*\d\d\w*\.([a-z0-9]{2,4}|JPE?G|PNG)")  # such as a dataset's many images
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "dtrain-output")
_PROJECT_FILES = {".git", "pyproject.toml", "setup.py", "requirements.txt"}
_MAX_READ = 1 << 20  # bytes of a file that are searched for secrets
_MAX_FILES = 200_000
_MAX_PATH_STRINGS = 2000
_MAX_DOTTED_NAMES = 5000


class FileGroup(NamedTuple):
    """Describes the files that one path, pattern or module added."""

    name: str
    size: int
    files: int
    why: str
    is_code: bool


class Files:
    """Collects the files that travel, with their sizes and the reason for each."""

    def __init__(self, options: Options, secrets: Secrets, findings: Findings, rebases: bool) -> None:
        """Starts with no files. With `rebases`, absolute paths into the notebook's folder are redirected."""
        self.cwd = Path.cwd()
        self.sizes: dict[Path, int] = {}
        self.folders: set[Path] = set()  # folders that must exist in the job, even if empty
        self.groups: list[FileGroup] = []
        self.credentials: set[Path] = set()  # credential files that travel because --include names them
        self.named: set[str] = set()  # every string that may be a path, whatever it names
        self.names: dict[str, str] = {}  # strings that may name a module or its attribute, and why
        self.formulas: list[str] = []  # found in configuration files
        self.literals: dict[str, str] = {}  # absolute paths, each with its part below the working folder
        self.with_literals: set[Path] = set()  # the files that contain any of `literals`
        self.external_paths = options.external_paths  # the paths given to --data and --mount
        self._rebases = rebases
        self._options, self._secrets, self._findings = options, secrets, findings
        self._external = [self._absolute(path) for path in options.external_paths]
        self._tried: set[tuple[Path, str]] = set()
        self._listings: dict[Path, set[str]] = {}
        self._total = 0

    def include(self, given: str | os.PathLike[str]) -> None:
        path = self._absolute(os.path.expanduser(given))
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            self._findings.problems.append(
                f"--include {given}: there is no such file or folder in {self.cwd}."
            )
        self._add(os.fspath(given), matches, "--include", asked=True)

    def add_code(self, location: Path, why: str) -> None:
        """Adds a script, a module or a whole package; from a folder without `__init__.py`, only code."""
        is_package = not location.is_dir() or (location / "__init__.py").exists()
        walked = self._walk(location)
        files = [file for file in walked if file.suffix == ".py" or (is_package and file.suffix != ".ipynb")]
        self._add(self.shown(location) + "/" * location.is_dir(), files, why, is_code=True)

    def mention(self, text: str, why: str, base: Path | None = None) -> None:
        """Adds the files that a string names, if it names any."""
        base = base or self.cwd
        if not text or len(text) > 1024 or "\n" in text or "\0" in text or (base, text) in self._tried:
            return
        if len(self.named) < _MAX_PATH_STRINGS:
            self.named.add(text)
        self._note_name(text, why)
        if (path_in_url := split_url(text)[1]) != text:
            for spelling in dict.fromkeys([path_in_url, unquote(path_in_url)]):
                self.mention(spelling, why, base)
            return
        if text.startswith(("/", "~/")):
            if start := next(filter(text.startswith, self.literals), None):
                self.mention((self.literals[start] + text.removeprefix(start)).lstrip("/"), why)
            else:
                self._warn_if_absolute(text, why)
            return
        if text.startswith("*/"):  # the unknown folder may be `base`
            self.mention(text[2:], why, base)
        is_inside = text.partition("/")[0] in self._listing(base)
        if f"{text}.dir" in self._listing(base) or (is_inside and os.path.isfile(base / f"{text}.dir")):
            for suffix in (".dir", ".dat", ".pag"):  # `shelve` adds these suffixes to its file name
                self.mention(text + suffix, why, base)
        if not is_inside and not _is_pattern(text):
            return
        self._tried.add((base, text))
        path = self._absolute(base / text)
        matches = [path] if os.path.exists(path) else self._matches(text, base)
        matches += [log for match in matches[:1] if os.path.isfile(log := Path(f"{match}.wal"))]  # DuckDB log
        self._add(text, [match for match in matches if not self.cwd.is_relative_to(match)], why)
        is_elsewhere = not self.cwd.is_relative_to(path.parent)
        if is_elsewhere and os.path.isdir(path.parent) and not self._is_left_out(path.parent):
            self.folders.add(path.parent)  # the job may write there

    def rebase(self, literal: str, inside: Path | None = None) -> None:
        """Records an absolute path into the notebook's folder, so that it is redirected in the job."""
        literal = split_url(literal)[1]
        if self._rebases and literal.startswith(("/", "~/")) and "\0" not in literal:
            path = os.path.expanduser(literal)
            rest = path_under(path, rebasable(str(self.cwd)))
            if rest is not None and not self._is_left_out(Path(path)):
                self.literals[literal] = rest
                self.with_literals.update(filter(None, [inside]))

    def is_excluded(self, path: Path) -> bool:
        for pattern in self._options.exclude:
            parts, wanted = self.shown(path).split("/"), os.path.normpath(pattern)
            prefixes = ["/".join(parts[: length + 1]) for length in range(len(parts))]
            if any(fnmatch(part, wanted.removeprefix("**/")) for part in (*parts, *prefixes)):
                self._findings.held_back.append(f"what matches --exclude {pattern}")
                return True
        return False

    def shown(self, path: Path) -> str:
        return os.path.relpath(path, self.cwd)

    def _matches(self, pattern: str, base: Path) -> list[Path]:
        if not (glob.has_magic(pattern) and re.search(r"\w", pattern)):
            return []
        found = sorted(glob.glob(pattern, root_dir=base, recursive=True))
        is_anchored = not glob.has_magic(pattern.partition("/")[0])
        return [self._absolute(base / name) for name in found if is_anchored or (base / name).is_file()]

    def _add(
        self, name: str, paths: list[Path], why: str, asked: bool = False, is_code: bool = False
    ) -> None:
        sizes = {}
        for path in paths:
            for file in self._walk(path):
                if self._total > self._options.max_size:
                    break  # the job will be refused as too large, and a huge tree takes long to list
                if file not in self.sizes and self._may_travel(file, asked and file == path):
                    sizes[file] = self.sizes[file] = databases.size_with_log(file)
                    self._total += sizes[file]
                if len(self.sizes) > _MAX_FILES:
                    self._findings.problems.append(
                        f"{name} has more than {_MAX_FILES:,} files ({why}). "
                        "Give it to the nodes with --data or --mount, or leave it out with --exclude."
                    )
                    return
        if sizes:
            self.groups.append(FileGroup(name, sum(sizes.values()), len(sizes), why, is_code))
        for file in config_files.files_to_read(sizes):
            self._follow_configuration(file, f"{self.shown(file)} ← {why}")

    def _note_name(self, text: str, why: str) -> None:
        is_full = len(self.names) >= _MAX_DOTTED_NAMES and (text.isidentifier() or text[-5:].islower())
        if not is_full and _DOTTED_NAME.fullmatch(text) and not _NUMBERED_FILE.fullmatch(text):
            self.names.setdefault(text, why)

    def _follow_configuration(self, file: Path, why: str) -> None:
        found = config_files.strings_in(file.read_text("utf-8-sig", "replace"), str(self.cwd))
        self.formulas += found.formulas
        for word in found.paths:
            self.rebase(word, inside=file)
            self.mention(word, why)
        for word in found.words:
            self._note_name(word, why)
            if word in self._listing(self.cwd):
                self.mention(word, why)
        for word in found.included:
            self.mention(word, why, file.parent)

    def _walk(self, path: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
        if self._is_left_out(path):
            return
        if not os.path.isdir(path):
            yield path
            return
        real = os.path.realpath(path)
        store = os.path.realpath(os.environ.get("DTRAIN_HOME", "/"))
        if real in above or real == store or (path / "pyvenv.cfg").exists():
            return
        names = sorted(
            name for name in self._listing(path) if name[0] != "." and name not in _SKIPPED_FOLDERS
        )
        if not names:
            self.folders.add(path)
        for name in names:
            yield from self._walk(path / name, above | {real})

    def _is_left_out(self, path: Path) -> bool:
        return any(path.is_relative_to(other) for other in self._external) or self.is_excluded(path)

    def _may_travel(self, file: Path, asked: bool) -> bool:
        name = self.shown(file)
        try:
            if not stat.S_ISREG(file.stat().st_mode) or databases.is_companion(file):
                return False
            start = _start_of(file)
        except OSError as error:
            self._findings.warnings.append(
                f"{name} stays behind, because it can't be read ({error.strerror})."
            )
            return False
        secret = self._secrets.in_bytes(start)
        is_configuration = file.suffix in config_files.SUFFIXES and not looks_like_credentials(name)
        is_credentials = looks_like_credentials(name) or _PRIVATE_KEY.search(start)
        if secret and (asked or is_configuration or file.suffix == ".py"):
            self._findings.problems.append(
                f"{name} holds the value of the secret {secret}. "
                f'Take it out, read os.environ["{secret}"] instead, and add --secret {secret}.'
            )
        elif secret or (is_credentials and not asked):
            self._findings.held_back.append(f"{name} (credentials)")
            how = f"Use --secret, or ship it with --include {name}."
            if secret:
                how = f"Pass it with --secret {secret}."
            self._findings.warnings.append(
                f"{name} stays behind, because it seems to hold credentials. {how}"
            )
            return False
        elif is_credentials:
            self.credentials.add(file)
        return True

    @cached_property
    def _project(self) -> Path:
        """Returns the notebook's folder, or its parent if that looks like a project's root."""
        above = self.cwd.parent
        return above if above != Path.home() and self._listing(above) & _PROJECT_FILES else self.cwd

    def _warn_if_absolute(self, text: str, why: str) -> None:
        path = self._absolute(os.path.expanduser(text))
        inside = path_under(str(path), rebasable(str(self._project))) is not None
        may_warn = len(self._tried) < _MAX_FILES and (self.cwd, "/") not in self._tried
        if inside and may_warn and not self._is_left_out(path):
            self._tried.add((self.cwd, "/"))  # warns only once, since a list may hold thousands of paths
            self._findings.warnings.append(
                f"{text} ({why}) is an absolute path into the notebook's project. Other machines lack it, "
                f'and on this one the job could change your own files. Write it as "{self.shown(path)}".'
            )

    def _listing(self, folder: Path) -> set[str]:
        if folder not in self._listings:
            try:
                self._listings[folder] = {".", "..", *os.listdir(folder)}
            except OSError:
                self._listings[folder] = set()
        return self._listings[folder]

    def _absolute(self, path: str | os.PathLike[str]) -> Path:
        return Path(os.path.normpath(self.cwd / path))


def looks_like_credentials(path: str) -> bool:
    return bool(_CREDENTIALS.search(path))


def _start_of(file: Path) -> bytes:
    if databases.is_in_use(file):
        return databases.text_in(file, _MAX_READ)
    with file.open("rb") as opened:
        return b"" if file.suffix.lower() in _MEDIA else opened.read(_MAX_READ)


def _is_pattern(text: str) -> bool:
    """Returns whether the text is a glob such as `*.csv` or `*/labels`, and not a sentence."""
    return "*" in text and " " not in text and bool(re.search(r"\.\w+$|/\w", text))
