"""Collects the part of jupyter-dtrain that ships in every bundle, under `lib/`."""

from __future__ import annotations

import importlib.util
import marshal
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_MODULES = ("__init__.py", "errors.py", "wording.py")
_MAIN = b"from jupyter_dtrain.runtime.entry import main\n\nmain()\n"
_SELDOM_USED = {"storage", "engines", "cluster"}  # not compiled: jobs that use them start slowly anyway
_CHECKED_BY_HASH = (0b11).to_bytes(4, "little")


@cache
def sources() -> dict[str, bytes]:
    """Returns the source files' contents, by their paths in the bundle."""
    parts = (file for part in ("runtime", "storage") for file in (_PACKAGE / part).rglob("*.py"))
    files = [*(_PACKAGE / name for name in _MODULES), *sorted(parts)]
    return {"lib/__main__.py": _MAIN} | {
        f"lib/{file.relative_to(_PACKAGE.parent)}": file.read_bytes() for file in files
    }


@cache
def caches() -> dict[str, bytes]:
    """Returns bytecode by path, so that no agent or rank compiles the runtime. Other Pythons ignore it."""
    found = {}
    for name, text in sources().items():
        original = _PACKAGE.parent / name.removeprefix("lib/")
        if name != "lib/__main__.py" and _SELDOM_USED.isdisjoint(Path(name).parts):
            # Reuse the installation's bytecode, unless the file has changed since `sources` read it.
            unchanged = original.exists() and original.read_bytes() == text
            code = (
                SourceFileLoader(name, str(original)).get_code(name)
                if unchanged
                else compile(text, name, "exec")
            )
            header = importlib.util.MAGIC_NUMBER + _CHECKED_BY_HASH + importlib.util.source_hash(text)
            cached = Path(importlib.util.cache_from_source(name)).name
            found[str(Path(name).parent / "__pycache__" / cached)] = header + marshal.dumps(code)
    return found
