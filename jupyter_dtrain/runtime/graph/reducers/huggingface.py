"""Reduces Hugging Face's datasets, and the parts of `Trainer` and `Accelerator` that belong to a process."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..reduction import Invoke, Reduction, look_up
from ..sender import Sender

# `TrainingArguments` sets these for the `Trainer` that is made from it, perhaps a cell later.
_TRAINER_VARIABLES = ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE")
_ACCUMULATION = ("plugin_kwargs", "sync_gradients")  # attributes of a `GradientState`


def reduce_shared_state(sender: Sender, state: Any) -> Reduction:
    """Reduces one of Accelerate's state objects, each of which is only a view of data kept in its class.

    A single-process state is copied. The receiver makes a distributed state afresh.
    """
    sender.note_module("accelerate")
    process = vars(sys.modules["accelerate"].PartialState)["_shared_state"]
    if getattr(process.get("distributed_type"), "value", "NO") == "NO":
        make = Invoke(_shared_state, type(state), dict(process), dict(vars(state)))
    else:
        make = Invoke(_own_state, type(state), process["_cpu"], vars(state).get("_mixed_precision"))
    variables = {name: os.environ[name] for name in _TRAINER_VARIABLES if name in os.environ}
    accumulation = {name: vars(state)[name] for name in _ACCUMULATION if name in vars(state)}
    return _set_up, (make, variables, accumulation)


def reduce_notebook_progress(sender: Sender, callback: Any) -> Reduction:
    """Replaces a notebook progress bar, which needs IPython and shows nothing in a log, by a terminal one."""
    sender.note_module("transformers")
    return look_up("transformers", "ProgressCallback"), ()


def _set_up(state: Any, variables: dict[str, str], accumulation: dict[str, Any]) -> Any:
    # Overwrite, as a new Accelerator would: a prepared loader that was unpickled earlier set the defaults.
    vars(state).update(accumulation)
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    return state


def reduce_mapped_table(sender: Sender, table: Any) -> Reduction:
    """Sends a dataset's rows. Its own pickle holds only the path of its cache file."""
    return look_up("datasets.table", "InMemoryTable"), (table.table,)


def _shared_state(cls: Any, process: dict[str, Any], own: dict[str, Any]) -> Any:
    of_process = look_up("accelerate", "PartialState._shared_state")
    for shared, sent in ((of_process, process), (cls._shared_state, own)):
        if not shared:
            shared.update(sent)
    state = object.__new__(cls)
    state.__dict__ = cls._shared_state
    return state


def _own_state(cls: Any, cpu: bool, precision: str | None) -> Any:
    if not cls._shared_state:
        plugin = look_up("accelerate.utils", "TorchDynamoPlugin")()
        as_accelerator = {"mixed_precision": precision, "dynamo_plugin": plugin, "_from_accelerator": True}
        options = as_accelerator if cls.__name__ == "AcceleratorState" else {}
        cls() if cls.__name__ == "GradientState" else cls(cpu=cpu, **options)
    return _shared_state(cls, {}, {})
