"""What several backends need to know of the user's own machine."""

from __future__ import annotations

import os
from typing import Any

from ..runtime.protocol.environment import belongs_to_kernel, is_network_setting, looks_secret
from ..runtime.system.gpus import Gpus
from ..spec import values


def local_file(value: Any) -> str:
    """The parser of a flag that names one. A follower may start in another folder."""
    return os.path.abspath(os.path.expanduser(values.text(value)))


def inheritable_variables(*, less: tuple[str, ...] = ()) -> dict[str, str]:
    """For a job's processes on this machine. `less` are prefixes of further names to leave out."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (belongs_to_kernel(name) or name.startswith(less))
        and (is_network_setting(name) or not looks_secret(name, value))
    }


def visible_gpus() -> list[str]:
    """Returns them as CUDA_VISIBLE_DEVICES names them. Asking a framework would take seconds."""
    return [gpu.name for gpu in Gpus(os.environ).visible()]
