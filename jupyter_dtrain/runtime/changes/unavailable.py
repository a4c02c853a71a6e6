"""Defines the placeholders for a value, and for an autograd graph, that could not come back from a job."""

from __future__ import annotations

import functools
import sys
from typing import Any, NoReturn

from ...errors import DTrainError

_USES = """call str format bool len iter next reversed contains getitem setitem delitem enter exit await
int float index round abs neg pos invert eq ne lt le gt ge fspath array"""
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"


class Unavailable:
    """Replaces a missing value. Any use raises an error that says why the value is missing."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle, IPython and debuggers ask for such names
            raise AttributeError(name)
        refuse(self)

    def __repr__(self) -> str:
        return f"<unavailable: {self._why}>"


def refuse(value: Unavailable, *args: object, **keywords: object) -> NoReturn:
    raise DTrainError(value._why)


for _name in (*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))):
    setattr(Unavailable, f"__{_name}__", refuse)


def without_graph(data: Any) -> Any:
    """Returns a tensor whose `backward` raises that its graph is gone, instead of silently doing nothing."""
    torch = sys.modules["torch"]
    with torch.enable_grad():
        return _graphless_function().apply(torch.empty(0, requires_grad=True), [data])


@functools.cache
def _graphless_function() -> Any:
    def backward(context: object, *gradients: object) -> None:
        raise DTrainError("This tensor's autograd graph stayed in the job. Compute the tensor again here.")

    methods = {
        "forward": staticmethod(lambda context, anchor, box: box[0]),
        "backward": staticmethod(backward),
    }
    return type("LeftInJob", (sys.modules["torch"].autograd.Function,), methods)
