"""Gives every node the best checkpoint of a training. Only rank 0 saves it, and nodes share no disk."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

_CHUNK = 64 << 20  # bytes


def share_weights(trainer: Any) -> None:
    """Sends the weights that rank 0 of a Hugging Face `Trainer` loaded for `load_best_model_at_end`."""
    is_replicated = trainer.accelerator.distributed_type.value.startswith("MULTI_")
    if not (trainer.args.load_best_model_at_end and is_replicated):
        return
    torch = sys.modules["torch"]
    trained = (each for each in trainer.model.parameters() if each.requires_grad)
    for tensor in (each.data for each in (*trained, *trainer.model.buffers())):
        if type(tensor) is torch.Tensor and tensor.device.type == trainer.args.device.type:
            received = tensor.contiguous()
            torch.distributed.broadcast(received, 0)
            tensor.copy_(received)


def share_files(trainer: Any) -> None:
    """Copies the best and the last checkpoint of a Lightning `Trainer` to the nodes that lack them."""
    strategy = trainer.strategy
    for callback in trainer.checkpoint_callbacks:
        for name in ("best_model_path", "last_model_path"):
            own = getattr(callback, name, "")
            if path := strategy.broadcast(own if own and os.path.isfile(own) else ""):
                setattr(callback, name, path)  # a name may hold a metric that differs between ranks
                _copy(strategy, path)
    strategy.barrier()


def _copy(strategy: Any, path: str) -> None:
    """Copies a file from rank 0 to each node that lacks it. All ranks must call this."""
    is_lacking = strategy.local_rank == 0 and not os.path.exists(path)
    if not strategy.reduce_boolean_decision(is_lacking, all=False):
        return
    with contextlib.ExitStack() as files:
        source = files.enter_context(open(path, "rb")) if strategy.is_global_zero else None
        if is_lacking:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        target = files.enter_context(open(path, "wb")) if is_lacking else None
        while chunk := strategy.broadcast(source.read(_CHUNK) if source else b""):
            if target:
                target.write(chunk)
