"""Prepares the pulled values of a rank other than 0. It has no baseline, so they travel whole."""

from __future__ import annotations

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from ..graph.pickler import Pickler
from ..graph.reduction import RECEIVER, Invoke, Receiver
from ..graph.sender import Sender
from ..graph.source import global_names
from ..graph.walking import walk
from ..protocol.manifest import RETURNED
from .reader import shipped_definition
from .unavailable import Unavailable

_LARGEST_RETURN_VALUE = 1 << 20  # or each rank would send its copy of a returned model, unasked
_TOO_LARGE = (
    "The function returned more than 1 MiB, which only rank 0 keeps. "
    "Assign the value to a global, and name that in --pull."
)


def values_to_send(pulled: Mapping[str, Any], sender: Sender, receiver: Receiver) -> dict[str, Any]:
    """Returns the pulled variables, with the globals that the job's own functions in them read.

    It makes the sender refer to the classes and functions that the kernel has.
    """
    for token, each in receiver.definitions.items():
        sender.replace(each, Invoke(shipped_definition, RECEIVER, token, each.__qualname__))
    values, namespace = dict(pulled), receiver.namespace
    if Pickler(sender).record(RETURNED, values.get(RETURNED)).size > _LARGEST_RETURN_VALUE:
        values[RETURNED] = Unavailable(_TOO_LARGE)
    shipped, new = set(map(id, receiver.definitions.values())), values
    while new:
        parts = walk(new.values(), enters=lambda part: id(part) not in shipped)
        functions = (each for key, each in parts.items() if type(each) is FunctionType and key not in shipped)
        codes = (each.__code__ for each in functions if each.__globals__ is namespace)
        read = {name for code in codes for name in global_names(code).read}
        new = {name: namespace[name] for name in sorted(read & namespace.keys() - values.keys())}
        values.update(new)
    return values
