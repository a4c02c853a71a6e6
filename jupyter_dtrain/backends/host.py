"""Tells backends about the user's own machine: its paths, variables and GPUs."""

from __future__ import annotations

import os
from typing import Any

from ..runtime.protocol.environment import belongs_to_kernel, is_network_setting, looks_secret
from ..runtime.system.gpus import Gpus
from ..spec import values


def local_file(value: Any) -> str:
    """Parses a flag that names a local file into an absolute path. A follower may start in another folder."""
    return os.path.abspath(os.path.expanduser(values.text(value)))


def inheritable_variables(*, less: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the variables that a job's local processes inherit. `less` are prefixes to leave out."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (belongs_to_kernel(name) or name.startswith(less))
        and (is_network_setting(name) or not looks_secret(name, value))
    }


def visible_gpus() -> list[str]:
    """Returns the GPUs as CUDA_VISIBLE_DEVICES names them. Asking a framework would take seconds."""
    return [gpu.name for gpu in Gpus(os.environ).visible()]
