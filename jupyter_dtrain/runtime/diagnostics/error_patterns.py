"""Recognises known errors by their text: a lost peer, a collective's timeout, and misuse of a GPU."""

from __future__ import annotations

import os
import re
from typing import Any

from ..protocol.events import SECONDARY
from ..system.gpus import HIDDEN_VARIABLE

# What a rank reports when the real cause is that a peer has gone.
_LOST_PEER = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Broken pipe|Connection refused|Socket closed"
    r"|DistNetworkError|DistStoreError|remote process exited|NCCL communicator was aborted|ncclRemoteError"
    r"|UnavailableError|AbortedError|Collective ops is aborted|coordination service|Gloo \S+ failed"
    r"|JAX distributed service detected fatal errors"
    r"|CommClosedError|FutureCancelledError|KilledWorker|NodeDiedError|LocalRayletDiedError"
    r"|Horovod has been shut down|MPI_ERR_PROC_(FAILED|ABORTED)",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(
    r"collective (operation )?timeout|Timed out waiting \d+ms for \w+ operation"
    r"|Application timeout caused pair closure|monitoredBarrier (in|after) \d+ ms",
    re.IGNORECASE,
)
_OPERATION = re.compile(r"OpType=_?(\w+)")
_MILLISECONDS = re.compile(r"(?:Timeout\(ms\)=|Timed out waiting |monitoredBarrier \w+ )(\d+)")
_TIMEOUT_HINT = (
    "Another rank did not reach that collective in time; the ranks' stacks show where each one was. "
    "If it is only slow, as when it evaluates or saves alone, give init_process_group a longer timeout."
)
# The native stack that follows a C++ error, and the lines that Python and C++ print around it.
_NOISE = re.compile(r"\s*($|frame #\d+|Exception raised from|terminate called|@ +0x|\*\*\* Check failure)")
_UNCAUGHT = re.compile(r"\s*what\(\):\s*")
_LAST_LINES = 8

_NO_SUCH_GPU = re.compile(r"invalid device (ordinal|id)|deserialize object on CUDA device", re.IGNORECASE)
_OWN_GPU_HINT = (
    'A rank of a distributed job sees only its own GPUs, from cuda:0. Write "cuda" in place of a number, '
    "also as `map_location`. If the code chooses a GPU for each rank, add --distribute=false."
)
_GPU_HINTS = {
    r"No backend type associated with device type cpu|Tensors must be CUDA": (
        "NCCL takes only tensors on a GPU. Move the model and the tensor to dtrain.device(), "
        "or call init_process_group() with no backend and no device_id, which takes both kinds."
    ),
    r"Duplicate GPU detected": (
        "NCCL needs a whole GPU for each rank. Use dtrain.device() in place of `cuda`, and no more --procs "
        "than GPUs. Ranks that share a GPU, or have MIG slices, need init_process_group() with no backend."
    ),
    r"Cannot re-initialize CUDA in forked subprocess": (
        "The code used a GPU before it forked. Move that use, and dtrain.device(), into the function "
        "that is launched."
    ),
    r"no kernel image is available": (
        "A package was not built for this GPU. Choose another build with --pip, or another --accelerator."
    ),
}


def last_lines(output: str) -> list[str]:
    """Returns a dead process's last lines of output, starting at its uncaught C++ error if it had one."""
    lines = [line for line in output.splitlines() if not _NOISE.match(line)]
    uncaught = [index for index, line in enumerate(lines[-4 * _LAST_LINES :]) if _UNCAUGHT.match(line)]
    return lines[-4 * _LAST_LINES :][uncaught[-1] :] if uncaught else lines[-_LAST_LINES:]


def uncaught_error(lines: list[str]) -> str:
    """Returns the message of the C++ error that starts `last_lines`, or ""."""
    return _UNCAUGHT.sub("", lines[0]) if lines and _UNCAUGHT.match(lines[0]) else ""


def reports_lost_peer(text: str) -> bool:
    return bool(_LOST_PEER.search(text))


def timeout_failure(rank: int, place: str, text: str) -> dict[str, Any]:
    """Returns the fields of a failure if `text` reports a collective's timeout, and otherwise {}."""
    if not _TIMEOUT.search(text):
        return {}
    operation, limit = _OPERATION.search(text), _MILLISECONDS.search(text)
    after = f" after {int(limit[1]) / 1000:g} s" if limit else ""
    which = f" ({operation[1].lower()})" if operation else ""
    return {
        "summary": f"rank {rank} timed out{after}, waiting for other ranks in a collective{which}{place}",
        "hint": _TIMEOUT_HINT,
        SECONDARY: True,
        "timed_out": True,
    }


def gpu_hint(error: str) -> str:
    """Returns the hint for an error that only a machine with GPUs gives, or ""."""
    if HIDDEN_VARIABLE in os.environ and _NO_SUCH_GPU.search(error):
        return _OWN_GPU_HINT
    return next((hint for pattern, hint in _GPU_HINTS.items() if re.search(pattern, error)), "")
