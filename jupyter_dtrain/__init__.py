"""Run a notebook cell on many workers with one line, and get the trained model back.

This file also ships in every bundle, so it stays lazy and runs on Python 3.9.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .api import get_job, list_jobs, submit
    from .client.job import Job
    from .client.sweep import Sweep
    from .errors import DTrainError, JobFailed
    from .runtime.rank.helpers import (
        checkpoint,
        checkpoint_dir,
        device,
        is_primary,
        local_rank,
        log,
        output_dir,
        rank,
        world_size,
    )
    from .spec import JobSpec, Pool

__version__ = "0.1.0"

__all__ = [
    "DTrainError",
    "Job",
    "JobFailed",
    "JobSpec",
    "Pool",
    "Sweep",
    "checkpoint",
    "checkpoint_dir",
    "device",
    "get_job",
    "is_primary",
    "list_jobs",
    "local_rank",
    "log",
    "output_dir",
    "rank",
    "submit",
    "world_size",
]

_MODULES = {
    **dict.fromkeys(__all__, "runtime.rank.helpers"),
    **dict.fromkeys(["DTrainError", "JobFailed"], "errors"),
    **dict.fromkeys(["JobSpec", "Pool"], "spec"),
    **dict.fromkeys(["get_job", "list_jobs", "submit"], "api"),
    "Job": "client.job",
    "Sweep": "client.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(__name__):
            raise
        raise AttributeError(
            f"dtrain.{name} is not available inside a job. Use it in another cell."
        ) from None
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": f"{__name__}.server"}]


def load_ipython_extension(shell: Any) -> None:
    from .views.magics import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from .views.magics import unload

    unload(shell)
