"""The parts of Hugging Face's `Trainer` and `Accelerator` that belong to the process that made them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ..parts import Invoke, Reduction, look_up
from . import libraries

if TYPE_CHECKING:
    from ..sender import Sender

# `TrainingArguments` sets these for the `Trainer` that is made from it, perhaps a cell later.
_HANDED_ON = ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE")
_ACCUMULATION = ("plugin_kwargs", "sync_gradients")  # of a `GradientState`


def reduce_shared_state(sender: Sender, state: Any) -> Reduction:
    make, args = libraries.reduce_shared_state(sender, state)
    variables = {name: os.environ[name] for name in _HANDED_ON if name in os.environ}
    accumulation = {name: vars(state)[name] for name in _ACCUMULATION if name in vars(state)}
    return _set_up, (Invoke(make, *args), variables, accumulation)


def reduce_notebook_progress(sender: Sender, callback: Any) -> Reduction:
    """Sends the progress bar of a terminal. A notebook's needs IPython, and shows nothing in a log."""
    sender.note_module("transformers")
    return look_up("transformers", "ProgressCallback"), ()


def _set_up(state: Any, variables: dict[str, str], accumulation: dict[str, Any]) -> Any:
    # As a new Accelerator does. A prepared loader that was loaded first has put the defaults there.
    vars(state).update(accumulation)
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    return state
