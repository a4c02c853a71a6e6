"""Gives spawned children the cell's definitions. They would look in a main file, and a cell has none."""

from __future__ import annotations

import sys
from pathlib import Path
from types import FunctionType
from typing import Any

from ..graph import rebasing
from ..graph.parts import Invoke, Receiver

# The child loads its preparation data before it has the parent's path, so it can't yet import this module.
_BOOTSTRAP = f"import sys; sys.path[:] = path; import {__name__} as spawning; spawning.adopt(*snapshot)"


def serve_children(bundle: Path, spawn: Any) -> None:
    """Wrap `multiprocessing.spawn`."""
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = {key: value for key, value in original(name).items() if not key.startswith("init_main_")}
        arguments = {"path": data["sys_path"], "snapshot": (str(bundle), rebasing.literals, *_snapshot())}
        return {**data, "definitions": Invoke(exec, _BOOTSTRAP, arguments)}

    spawn.get_preparation_data = get_preparation_data


def adopt(bundle: str, literals: dict[str, str], index: bytes, packs: list[bytearray]) -> None:
    """In the child."""
    from ..graph.archive import Archive
    from .loader import furnish

    namespace = vars(sys.modules["__main__"])
    furnish(Path(bundle))
    rebasing.literals.update(literals)
    for name, value in Archive(index, lambda file: packs[int(file)]).load(
        "main", Receiver(namespace, Path(bundle))
    ):
        namespace[name] = value


def _snapshot() -> tuple[bytes, list[bytearray]]:
    """The current functions and classes, and those of the globals they read that can be sent."""
    from ..graph.archive import Layout
    from ..graph.load_order import Survey
    from ..graph.sender import Sender

    namespace = vars(sys.modules["__main__"])
    survey = Survey(Sender(namespace))
    for name, value in list(namespace.items()):
        is_definition = isinstance(value, (type, FunctionType)) or hasattr(type(value), "cache_info")
        if is_definition and value.__module__ == "__main__":
            survey.add(name, value)
    layout = Layout({"main": survey.dump()})
    packs = [bytearray().join(pack.chunks()) for pack in layout.packs]
    return layout.index([str(number) for number in range(len(packs))]), packs
