"""Shows each rank only its own GPUs, so that `.cuda()` and "cuda:0" mean another GPU in each."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..protocol.rank_channel import NO_NCCL_VARIABLE
from ..system.gpus import HIDDEN_VARIABLE, VISIBLE_VARIABLE, named_in

_NOT_INITIALIZED = 3  # what the driver answers before CUDA has started


def hide_others() -> None:
    """Narrows `CUDA_VISIBLE_DEVICES` to this rank's share of the node's GPUs."""
    names = named_in(os.environ) or []
    local_rank, ranks = int(os.environ["DTRAIN_LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if not names:
        return
    each = max(1, len(names) // ranks)
    first = local_rank * each % len(names)
    os.environ[HIDDEN_VARIABLE] = os.environ[VISIBLE_VARIABLE]
    os.environ[VISIBLE_VARIABLE] = ",".join(names[first : first + each])
    if len(names) < ranks:
        os.environ[NO_NCCL_VARIABLE] = "1"
    _ignore_choices()


def show_all() -> None:
    """Shows the node's GPUs again, unless CUDA has started and so no longer reads the variable."""
    if HIDDEN_VARIABLE in os.environ and not _has_cuda_started():
        os.environ[VISIBLE_VARIABLE] = os.environ.pop(HIDDEN_VARIABLE)


def _ignore_choices() -> None:
    """Ignores the code's own assignments to `CUDA_VISIBLE_DEVICES`, except one that hides all GPUs."""
    table = type(os.environ)
    original = table.__setitem__

    def set_variable(variables: Any, name: str, value: str) -> None:
        if not (name == VISIBLE_VARIABLE and HIDDEN_VARIABLE in variables and named_in({name: value})):
            original(variables, name, value)

    table.__setitem__ = set_variable  # type: ignore[method-assign]


def _has_cuda_started() -> bool:
    import ctypes

    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return True
    try:  # `torch.cuda.is_available()` starts the driver, and torch does not record that
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
