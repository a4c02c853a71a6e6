"""Keeps `torch.compile` out of the code that splits a call, and lets it compile the model's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...system.import_hooks import when_imported


class _Compiler:
    is_used = False


def patch(module_call: Any) -> None:
    """Prepares for the compiler, without importing it. `module_call` is torch's own `Module.__call__`."""
    # The compiler skips a `__call__` that it takes for torch's own, so a compiled step would never be split.
    when_imported(
        "torch._dynamo.utils", lambda utils: vars(utils).update(unpatched_nn_module_call=module_call)
    )
    when_imported("torch._dynamo", _allow_graph_breaks)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` such that the compiler ends its graph there, and does not look inside."""
    disabled = torch._disable_dynamo(function)
    return lambda *args, **kwargs: (disabled if _Compiler.is_used else function)(*args, **kwargs)


def frames_compiled() -> int:
    """Returns a count that rises when compiled code meets a new case, such as another branch."""
    return int(torch._dynamo.utils.counters["frames"]["total"]) if _Compiler.is_used else 0


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which compiled code runs as it was written."""
    if _Compiler.is_used and hasattr(torch.compiler, "set_stance"):
        stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return contextlib.nullcontext()


def _allow_graph_breaks(dynamo: Any) -> None:
    """Drops `fullgraph`, which changes no result, since every exchange between ranks ends a graph."""
    original = dynamo.optimize

    @functools.wraps(original)
    def optimize(*args: Any, **kwargs: Any) -> Any:
        _Compiler.is_used = True
        return original(*args, **{**kwargs, "nopython": False})

    dynamo.optimize = optimize
