"""Keeps the loss of Hugging Face's `Trainer` from growing with the number of ranks.

`Trainer` gives a model the number of labels on all ranks, expects the loss to be divided by it, and so
multiplies the loss by the number of ranks. Many models, such as BERT's classifiers, ignore that number.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

_ignores_count: weakref.WeakKeyDictionary[Any, dict[bool, bool]] = weakref.WeakKeyDictionary()  # by trainer


class _Count(torch.Tensor):  # type: ignore[misc]
    """Counts the operations that compute with it."""

    uses = 0

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if function.__name__ in ("__get__", "to"):
            return result
        cls.uses += 1
        with torch._C.DisableTorchFunctionSubclass():
            return result.as_subclass(torch.Tensor) if isinstance(result, cls) else result


def compute_loss(original: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns `Trainer`'s loss, divided by the number of ranks if the model ignores the number of labels."""
    count = kwargs.get("num_items_in_batch")
    if not (isinstance(count, torch.Tensor) and _is_multiplied(trainer)):
        return original(trainer, model, *args, **kwargs)
    by_mode, uses = _ignores_count.setdefault(trainer, {}), _Count.uses
    if model.training not in by_mode:
        if any(hasattr(part, "_orig_mod") for part in model.modules()):  # compiled code may hide a use
            by_mode[model.training] = False
        else:
            kwargs["num_items_in_batch"] = count.as_subclass(_Count)
    result = original(trainer, model, *args, **kwargs)
    if not by_mode.setdefault(model.training, _Count.uses == uses):
        return result
    ranks = trainer.accelerator.num_processes
    return (result[0] / ranks, *result[1:]) if isinstance(result, tuple) else result / ranks


def _is_multiplied(trainer: Any) -> bool:
    """Tells whether this trainer multiplies the loss by the number of ranks."""
    takes_count = getattr(trainer, "model_accepts_loss_kwargs", False) or trainer.compute_loss_func
    has_whole_model = getattr(trainer, "get_tp_size", lambda: 1)() == 1
    is_replicated = trainer.accelerator.distributed_type.value.startswith("MULTI_") and has_whole_model
    return bool(
        getattr(trainer.args, "average_tokens_across_devices", False) and takes_count and is_replicated
    )
