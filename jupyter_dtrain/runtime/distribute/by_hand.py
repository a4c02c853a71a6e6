"""Ends distribution when the code turns out to know about ranks, in a way that the submit could not see."""

from __future__ import annotations

import sys
from typing import Any

from ..protocol import rank_channel
from ..system.import_hooks import when_imported
from . import generators, own_gpus, state


def watch() -> None:
    """Makes a call of `init_process_group` end distribution."""
    when_imported("torch.distributed", _watch_default_group)


def take_over(what: str) -> None:
    """Ends distribution, so that each rank goes on by itself. `what` completes "The code …"."""
    if state.is_in_step():  # elsewhere, the ranks would not all stop at the same line
        state.stop()
        own_gpus.show_all()
        generators.seed_apart()
        rank_channel.report("undistributed", reason=what)


def _watch_default_group(distributed: Any) -> None:
    from .patching import wrap  # not at the top, since every job imports this module

    wrap(distributed, "init_process_group", _form_group, sys.modules.get("torch.distributed.device_mesh"))


def _form_group(call: Any) -> Any:
    take_over("formed a process group")
    return call()
