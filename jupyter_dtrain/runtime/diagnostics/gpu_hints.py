"""Says what to do about the errors that only a machine with GPUs gives."""

from __future__ import annotations

import re

_HINTS = {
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


def hint_for(error: str) -> str:
    """Returns the hint for an error's message, or nothing."""
    return next((hint for pattern, hint in _HINTS.items() if re.search(pattern, error)), "")
