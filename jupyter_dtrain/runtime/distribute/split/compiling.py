"""Keeps `torch.compile` out of the code that splits a call, and lets it compile the model's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...system.import_hooks import when_imported

# A graph that ends inside a block is compiled again for each size of that block. torch allows 8 versions.
_DEFAULT_VERSIONS, _MOST_VERSIONS = 8, 32


class _Compiler:
    """Records whether the code has used the compiler, and whether `eagerly` has paused it."""

    is_used = is_paused = False


_passed_over: set[Any] = set()  # code objects


def patch(module_call: Any) -> None:
    """Prepares for the compiler, without importing it. `module_call` is torch's own `Module.__call__`."""
    # The compiler skips a `__call__` that it takes for torch's own, so a compiled step would never be split.
    when_imported(
        "torch._dynamo.utils", lambda utils: vars(utils).update(unpatched_nn_module_call=module_call)
    )
    when_imported("torch._dynamo", _allow_graph_breaks)


def leave_untraced(*functions: Any) -> None:
    """Lets the compiler trace through these functions from the user's code, but never begin a graph there."""
    _passed_over.update(each.__code__ for each in functions)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a wrapper of `function` at which the compiler ends its graph, without looking inside."""
    disabled = torch._disable_dynamo(function)

    def run(*args: Any, **kwargs: Any) -> Any:
        return (disabled if _Compiler.is_used else function)(*args, **kwargs)

    leave_untraced(run)
    return run


def around() -> Any:
    """Returns the active compiler if the running code is inside a compiled function, or else None."""
    if not _Compiler.is_used or torch.compiler.is_compiling():
        return None
    return getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)()


def compiled_by(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function from uncompiled code, with the compiler that `around` gave."""
    if _Compiler.is_paused:
        return function(*args, **kwargs)
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    before = set_compiler(compiler)
    try:
        return _begin_graph(function, args, kwargs)
    finally:
        set_compiler(before)


def frames_compiled() -> int:
    """Returns a count that rises when compiled code meets a new case, such as another branch."""
    return int(torch._dynamo.utils.counters["frames"]["total"]) if _Compiler.is_used else 0


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs compiled code as it was written."""
    was_paused, _Compiler.is_paused = _Compiler.is_paused, True
    has_stances = _Compiler.is_used and hasattr(torch.compiler, "set_stance")
    try:
        with torch.compiler.set_stance("force_eager") if has_stances else contextlib.nullcontext():
            yield
    finally:
        _Compiler.is_paused = was_paused


def _begin_graph(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives the compiler a function to begin with, which it would not do with one of torch's layers."""
    return function(*args, **kwargs)


def _allow_graph_breaks(dynamo: Any) -> None:
    """Drops `fullgraph`, which changes no result, since every exchange between ranks ends a graph."""
    original = dynamo.optimize

    @functools.wraps(original)
    def optimize(*args: Any, **kwargs: Any) -> Any:
        if not _Compiler.is_used:
            _Compiler.is_used = True
            if getattr(dynamo.config, "cache_size_limit", None) == _DEFAULT_VERSIONS:
                dynamo.config.cache_size_limit = _MOST_VERSIONS
            for code in _passed_over if hasattr(dynamo.eval_frame, "skip_code") else ():
                dynamo.eval_frame.skip_code(code)
        return original(*args, **{**kwargs, "nopython": False})

    dynamo.optimize = optimize
