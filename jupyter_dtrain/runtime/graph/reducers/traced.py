"""Reduces functions that JAX or TensorFlow traces. A trace keeps the values that globals had at the time."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ..reduction import RECEIVER, Invoke, Receiver, Reduction, bound, look_up, new_instance, then
from ..sender import Sender

Call = tuple[tuple[Any, ...], dict[str, Any]]


def reduce_jax_function(sender: Sender, function: Any) -> Reduction:
    """Sends a jitted function with its attributes, which its own pickle drops and `lower` needs."""
    read = sender.globals_when_traced(function) if function._cache_size() else {}
    keys = look_up("jax._src.interpreters.partial_eval", "trace_to_jaxpr").cache_keys() if read else ()
    calls = [key[2][0].map(_describe).unflatten() for key in keys if key[0]() is function._fun]
    state = function.__getstate__(), vars(function), (RECEIVER, "trace", calls, read)
    return then(new_instance, (type(function),), _restore_and_trace, state)


def reduce_tensorflow_function(sender: Sender, function: Any) -> Reduction:
    """Sends the Python function and the decorator's options, since its graphs belong to this process."""
    sender.note_module("tensorflow")
    options = {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }
    traces = function._function_cache.values()
    read = sender.globals_when_traced(function) if traces else {}
    calls = [trace.structured_input_signature for trace in traces] if read else []
    state = RECEIVER, "get_concrete_function", calls, read
    return then(_tensorflow_function, (function.python_function, options), _trace, state)


def _restore_and_trace(function: Any, state: tuple[Any, dict[str, Any], Any]) -> None:
    function.__setstate__(state[0])
    vars(function).update(state[1])
    _trace(function, state[2])


def _describe(abstract: Any) -> Invoke:
    return Invoke(_shape_and_type, abstract.shape, abstract.dtype, abstract.weak_type)


def _shape_and_type(shape: tuple[int, ...], dtype: Any, weak_type: bool) -> Any:
    return sys.modules["jax"].ShapeDtypeStruct(shape, dtype, weak_type=weak_type)


def _tensorflow_function(function: Any, options: dict[str, Any]) -> Any:
    return look_up("tensorflow", "function")(function, **options)


def _trace(function: Any, state: tuple[Receiver, str, list[Call], Mapping[str, Any]]) -> None:
    receiver, method, calls, read = state
    with bound(receiver.namespace, read):
        for args, keywords in calls:
            getattr(function, method)(*args, **keywords)
