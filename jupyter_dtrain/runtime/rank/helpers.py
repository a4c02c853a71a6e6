"""Implements what training code calls, such as `dtrain.rank()`. Outside a job, this is rank 0 of 1."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import DTrainError
from ..distribute.by_hand import take_over
from ..frameworks import safe_points
from ..frameworks.process_groups import own_rank, ranks_on_this_node, spawned_group
from ..protocol import output_paths, rank_channel
from ..protocol.launch import CHECKPOINTS
from ..protocol.output_paths import OUTPUT_VARIABLE
from ..system.gpus import own_index

_MOST_METRICS = 1000


def rank() -> int:
    """Returns this process's number in the whole job, from 0."""
    take_over("called dtrain.rank()")
    return own_rank()


def world_size() -> int:
    """Returns the number of ranks in the job."""
    take_over("called dtrain.world_size()")
    group = spawned_group()
    return int(group.get_world_size() if group else os.environ.get("DTRAIN_WORLD_SIZE", 1))


def local_rank() -> int:
    """Returns this process's number on its node, from 0."""
    take_over("called dtrain.local_rank()")
    return _local_rank()


def _local_rank() -> int:
    if group := spawned_group():
        return own_rank() - ranks_on_this_node(group).start
    if "DTRAIN_SPAWNS_RANKS" in os.environ and "LOCAL_RANK" in os.environ:  # set by the code's own launcher
        return int(os.environ["LOCAL_RANK"])
    return int(os.environ.get("DTRAIN_LOCAL_RANK", 0))


def is_primary() -> bool:
    """Tells whether this is rank 0, whose variables come back to the notebook."""
    take_over("called dtrain.is_primary()")
    return own_rank() == 0


def device() -> Any:
    """Returns this process's accelerator, or else the CPU, in the framework's own form.

    Under torch it is a `torch.device`, and also becomes the current CUDA device.
    """
    framework = os.environ.get("DTRAIN_FRAMEWORK")
    if framework == "ray" and "ray.train.torch" in sys.modules and "LOCAL_RANK" in os.environ:
        return sys.modules["ray.train.torch"].get_device()  # Ray's workers see all their node's GPUs
    if framework in (None, "none", "mpi", "ray", "dask"):
        framework = next((name for name in ("torch", "jax", "tensorflow") if name in sys.modules), None)
    if framework == "jax":
        import jax

        return jax.local_devices()[0]
    if framework == "tensorflow":
        import tensorflow

        return "/GPU:0" if tensorflow.config.list_physical_devices("GPU") else "/CPU:0"
    try:
        import torch
    except ModuleNotFoundError:
        return "cpu"
    if os.environ.get("PJRT_DEVICE") == "TPU":
        return importlib.import_module("torch_xla").device()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = torch.device("cuda", own_index(_local_rank(), torch.cuda.device_count()))
    torch.cuda.set_device(chosen)
    return chosen


def log(step: float | None = None, **metrics: Any) -> None:
    """Records numbers, which the card draws as curves. Outside a job they are printed."""
    if len(metrics) > _MOST_METRICS:
        raise DTrainError(f"dtrain.log takes at most {_MOST_METRICS} metrics a call, not {len(metrics)}.")
    if isinstance(step, dict):
        raise DTrainError("dtrain.log takes metrics by keyword. Write dtrain.log(**metrics).")
    values = {name: _number(name, value) for name, value in metrics.items()}
    at = None if step is None else _number("step", step)
    if rank_channel.in_job():
        rank_channel.report("metrics", rank=own_rank(), step=at, values=values)
        if at is not None:
            safe_points.start(Path(os.environ.get(OUTPUT_VARIABLE, ""), CHECKPOINTS))
            safe_points.note_report(values, at)
    else:
        shown = values if at is None else {"step": at, **values}
        print(*(f"{name}={value:g}" for name, value in shown.items()))


def output_dir() -> Path:
    """Returns a folder whose files are kept as artifacts. Outside a job it is `dtrain-output`."""
    return output_paths.make_output_folder()


def checkpoint_dir() -> Path:
    """Returns the folder for checkpoints. A retry or `--resume` starts with its last whole save."""
    folder = output_dir() / CHECKPOINTS
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    if rank_channel.in_job():
        safe_points.start(folder)
        if is_new:
            safe_points.note_new_folder()
    return folder


@contextlib.contextmanager
def checkpoint() -> Iterator[Path]:
    """Yields `checkpoint_dir()` for one save, which is committed as the last rank leaves the block.

    If the block raises on any rank, the earlier checkpoint stands. Outside a job it only yields the folder.
    """
    folder = checkpoint_dir()
    with safe_points.block() if rank_channel.in_job() else contextlib.nullcontext():
        yield folder


def _number(name: str, value: Any) -> float:
    try:
        plain = value.item() if hasattr(value, "item") else value
        if not isinstance(plain, (str, bytes)):
            return int(plain) if isinstance(plain, int) and abs(plain) < 2**63 else float(plain)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise DTrainError(
        f"dtrain.log takes single numbers, but `{name}` is a {type(value).__name__}. "
        "Reduce it first, as with .mean(), or print it."
    )
