"""Reduces Patsy's stateful transforms, such as `center` and `bs`, which a fitted formula holds."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from ..reduction import Reduction, look_up
from ..sender import Sender
from . import functions


def reduce_function(sender: Sender, function: FunctionType) -> Reduction:
    """Rebuilds a transform from the class whose name it has taken. Other functions travel as usual."""
    if cls := vars(function).get("__patsy_stateful_transform__"):
        return _transform, (cls,)
    return functions.reduce_function(sender, function)


def _transform(cls: type) -> Any:
    return look_up("patsy", "stateful_transform")(cls)
