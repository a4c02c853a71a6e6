"""Finds which of the given environment variables a job's libraries read."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...runtime.protocol.launch import canonical
from ..files.requirements import Requirements, add_installed, find_distribution

_READ_BY_PYTHON = re.compile(r"PYTHON[A-Z_]+|TZ|LANG(UAGE)?|LC_\w+|MALLOC_\w+|GLIBC_TUNABLES")
_READ_BY_STANDARD_MODULES = {
    "urllib": re.compile(r"\w+_proxy", re.IGNORECASE),
    "tempfile": re.compile("TE?MP"),
}
# Variables read by the installer, or by native runtimes that a node's build of a package may include.
_READ_BESIDE_ANY_PACKAGE = re.compile(
    r"(G?OMP|MKL|OPENBLAS|BLIS|VECLIB|DNNL|ONEDNN|NCCL|GLOO|UCX|FI|OMPI|MPICH|I_MPI|CUDA|CUBLAS|CUDNN"
    r"|NVIDIA|HIP|HSA|ROCM|MIOPEN|PIP|UV)_\w+|(?i:(HTTPS?|ALL|NO)_PROXY)"
)
# Prefixes catch computed names, and names in a binary too large to search. A library's name is a prefix too.
_PREFIXES = {
    "torch": ("PYTORCH_", "TORCH", "ATEN_", "C10_", "TP_", "TRITON_"),
    "tensorflow": ("TF_", "XLA_", "TPU_", "GRPC_"),
    "jax": ("XLA_", "TF_", "TPU_", "LIBTPU_", "PJRT_"),
    "torch-xla": ("XLA_", "TPU_", "LIBTPU_", "PJRT_"),
    "pyarrow": ("ARROW_",),
    "polars": ("RAYON_",),
    "comet-ml": ("COMET_",),
    "lightning": ("PL_",),
    "pytorch-lightning": ("PL_",),
    "botocore": ("AWS_",),
}
_READ_ANY = {"dynaconf", "environs", "decouple", "configargparse"}  # packages that read any variable
_BINARY = re.compile(r"\.(so(\.\d+)*|dylib)$")
_MAX_BINARY_SIZE = 48 << 20


class _Library(NamedTuple):
    name: str
    places: tuple[str, ...]  # the library's files and folders
    version: str = ""


_found: dict[_Library, dict[str, bool]] = {}  # cached by variable, since a search can take a second


def read_by_libraries(names: Set[str], packages: Set[str]) -> set[str]:
    """Returns the `names` that the top-level modules `packages`, or their dependencies, may read."""
    if not names or packages & _READ_ANY:
        return set(names)
    installed = packages - sys.stdlib_module_names
    patterns = [_READ_BY_PYTHON, *filter(None, map(_READ_BY_STANDARD_MODULES.get, packages))]
    patterns += [_READ_BESIDE_ANY_PACKAGE] if installed else []
    read = {name for name in names if any(pattern.fullmatch(name) for pattern in patterns)}
    libraries = _libraries(frozenset(installed)) if installed and read != names else []
    prefixes = tuple(prefix for library in libraries for prefix in _prefixes(library.name))
    read |= {name for name in names if name.upper().startswith(prefixes)}
    for library in libraries:
        read |= _search(library, names - read)
    return read


def _prefixes(library: str) -> tuple[str, ...]:
    return (f"{library.upper().replace('-', '_')}_", *_PREFIXES.get(library, ()))


def _libraries(packages: frozenset[str]) -> list[_Library]:
    """Returns the libraries of `packages` and of their dependencies, direct dependencies first."""
    providers = Requirements()
    add_installed(providers, packages, pins_only=True)
    pending, found = list(providers.pins), []
    for name in pending:
        if distribution := _distribution(name, providers.pins.get(name)):
            found.append(distribution[0])
            pending += [needed for needed in distribution[1] if needed not in pending]
    covered = {place for library in found for place in library.places}
    for package in sorted(packages):
        with suppress(ImportError, ValueError):
            spec = find_spec(package)
            places = (spec.submodule_search_locations or filter(None, [spec.origin])) if spec else ()
            found.append(_Library(canonical(package), tuple({*map(str, places)} - covered)))
    return found


@cache
def _distribution(name: str, pinned: str | None) -> tuple[_Library, list[str]] | None:
    """Returns an installed distribution, and the names of its non-optional dependencies."""
    if (distribution := find_distribution(name)) is None:
        return None
    paths = re.findall(r"^[^,]+", distribution.read_text("RECORD") or "", re.MULTILINE)
    tops = {path.partition("/")[0] for path in paths} - {"..", "__pycache__"}
    places = tuple(sorted(str(distribution.locate_file(top)) for top in tops))
    needs = (re.split(r"[^\w.-]", line)[0] for line in distribution.requires or () if "extra" not in line)
    return _Library(name, places, distribution.version), list(map(canonical, needs))


def _search(library: _Library, names: Set[str]) -> set[str]:
    known = _found.setdefault(library, {})
    if new := names - known.keys():
        read: set[str] = set()
        for file in _files(library.places):
            with suppress(OSError):
                read.update(_named_in(file, new - read))
        known |= {name: name in read for name in new}
    return {name for name in names if known[name]}


def _files(places: Iterable[str]) -> Iterator[str]:
    for place in places:
        yield place
        for parent, folders, files in os.walk(place):
            folders[:] = [name for name in folders if name not in ("tests", "__pycache__", "include")]
            yield from (os.path.join(parent, name) for name in files)


def _named_in(file: str, names: Set[str]) -> Iterator[str]:
    if file.endswith(".py"):
        source = Path(file).read_bytes()
        if b"environ" in source or b"getenv" in source or b"_ENV" in source:
            prefixes = _computed_prefixes(source)
            for name in names:
                word = os.fsencode(name)
                # A single word, such as "DEBUG", has many other uses.
                context = b"" if "_" in name else rb"(?:env|environ|get)\s*[(\[]\s*"
                quoted = rb"%b[\"']%b[\"']" % (context, re.escape(word))
                is_quoted = word in source and re.search(quoted, source)
                if is_quoted or word.startswith(prefixes):
                    yield name
    elif _BINARY.search(file) and os.path.getsize(file) <= _MAX_BINARY_SIZE:
        code = Path(file).read_bytes()
        if b"getenv" in code:
            # Rust's strings have no final NUL. A single word must have NULs, or it would match by chance.
            needles = {name: name if "_" in name else f"\0{name}\0" for name in names if len(name) >= 6}
            yield from (name for name, text in needles.items() if os.fsencode(text) in code)


def _computed_prefixes(source: bytes) -> tuple[bytes, ...]:
    """Returns `LIB_` for source that has `"LIB_" + key`, `f"LIB_{key}"` or `startswith("LIB_")`."""
    return tuple({*re.findall(rb"""["']([A-Z][A-Z0-9_]+_)["'{%]""", source)})
