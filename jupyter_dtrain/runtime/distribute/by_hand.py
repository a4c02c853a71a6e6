"""Ends distribution when the code turns out to know about ranks, in a way that the submit could not see."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ..protocol import rank_channel
from ..system.import_hooks import when_imported
from . import generators, own_gpus, state

_IMPORTERS = ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh")


def watch() -> None:
    when_imported("torch.distributed", _watch_default_group)


def take_over(what: str) -> None:
    """Lets each rank go on by itself. `what` completes "The code …"."""
    if state.is_in_step():  # elsewhere, the ranks would not all stop at the same line
        state.stop()
        own_gpus.show_all()
        generators.seed_apart()
        rank_channel.report("undistributed", reason=what)


def _watch_default_group(distributed: Any) -> None:
    original: Any = getattr(distributed, "init_process_group", None)
    if original is None:  # this build of torch has no collectives
        return

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        take_over("formed a process group")
        return original(*args, **kwargs)

    for module in map(sys.modules.get, _IMPORTERS):
        if module and getattr(module, "init_process_group", None) is original:
            vars(module)["init_process_group"] = init_process_group
