"""Adapts torch's default process group, and finds the ranks in a group that the code formed itself."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ..protocol.rank_channel import NO_NCCL_VARIABLE
from ..system.import_hooks import when_imported

never_formed = False  # whether it is certain that this process has formed no group so far


def prepare() -> None:
    """Makes the default group take CPU tensors too, once torch is imported.

    Since torch 2.6, a group with no named backend gets only NCCL on a machine with GPUs, so code that works
    on a CPU machine would fail there.
    """
    when_imported("torch.distributed.distributed_c10d", _add_gloo)


def _add_gloo(c10d: Any) -> None:
    global never_formed
    if not (hasattr(c10d, "BackendConfig") and c10d.is_gloo_available()):
        return
    original, never_formed = c10d.BackendConfig.__init__, True

    @functools.wraps(original)
    def configure(config: Any, backend: str, *args: Any, **kwargs: Any) -> None:
        global never_formed
        never_formed = False
        original(config, backend, *args, **kwargs)
        chosen = getattr(config, "device_backend_map", {})
        if backend == "undefined" and chosen.get("cuda") == "nccl":
            gloo = c10d.Backend("gloo")
            shared = {"cuda": gloo} if NO_NCCL_VARIABLE in os.environ else {}
            config.device_backend_map = {"cpu": gloo, **chosen, **shared}

    c10d.BackendConfig.__init__ = configure


def spawned_group() -> Any:
    """Returns `torch.distributed` if the code has spawned its own ranks and formed their group, else None.

    Only that group then knows the number of each rank.
    """
    distributed = sys.modules.get("torch.distributed") if "DTRAIN_SPAWNS_RANKS" in os.environ else None
    return distributed if distributed and distributed.is_initialized() else None


def own_rank() -> int:
    """Returns this process's rank. Unlike `dtrain.rank`, it leaves a distributed job distributed."""
    group = spawned_group()
    return int(group.get_rank() if group else os.environ.get("DTRAIN_RANK", 0))


def ranks_on_this_node(group: Any) -> range:
    """Returns the ranks of a `spawned_group` that share this process's node."""
    per_node = max(1, group.get_world_size() // int(os.environ["NNODES"]))
    first = group.get_rank() - int(os.environ.get("LOCAL_RANK", group.get_rank() % per_node))
    return range(first, first + per_node)
