"""The parts of Hugging Face's `Trainer` and `Accelerator` that belong to the process that made them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from . import libraries
from .parts import Invoke, Reduction, look_up

if TYPE_CHECKING:
    from .sender import Sender

# `TrainingArguments` sets these for the `Trainer` that is made from it, perhaps a cell later.
_HANDED_ON = ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE")


def reduce_shared_state(sender: Sender, state: Any) -> Reduction:
    make, args = libraries.reduce_shared_state(sender, state)
    variables = {name: os.environ[name] for name in _HANDED_ON if name in os.environ}
    return _with_variables, (variables, Invoke(make, *args))


def reduce_notebook_progress(sender: Sender, callback: Any) -> Reduction:
    """Sends the progress bar of a terminal. A notebook's needs IPython, and shows nothing in a log."""
    sender.note_module("transformers")
    return look_up("transformers", "ProgressCallback"), ()


def _with_variables(variables: dict[str, str], state: Any) -> Any:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    return state
