"""Makes torch's default process group take tensors on the CPU too, on a machine with GPUs.

Since 2.6 a group with no named backend gets only NCCL there, so code that works on a CPU machine fails.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from ..system.import_hooks import when_imported

NO_NCCL_VARIABLE = "DTRAIN_NO_NCCL"  # set where ranks share a GPU or have MIG slices, which NCCL refuses


def prepare() -> None:
    """Arranges that for when torch is imported."""
    when_imported("torch.distributed.distributed_c10d", _add_gloo)


def _add_gloo(c10d: Any) -> None:
    if not (hasattr(c10d, "BackendConfig") and c10d.is_gloo_available()):
        return
    original = c10d.BackendConfig.__init__

    @functools.wraps(original)
    def configure(config: Any, backend: str, *args: Any, **kwargs: Any) -> None:
        original(config, backend, *args, **kwargs)
        chosen = getattr(config, "device_backend_map", {})
        if backend == "undefined" and chosen.get("cuda") == "nccl":
            gloo = c10d.Backend("gloo")
            shared = {"cuda": gloo} if NO_NCCL_VARIABLE in os.environ else {}
            config.device_backend_map = {"cpu": gloo, **chosen, **shared}

    c10d.BackendConfig.__init__ = configure
