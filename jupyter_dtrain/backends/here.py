"""What several backends need to know of the user's own machine."""

from __future__ import annotations

import os
import shutil
import subprocess
from typing import Any

from ..runtime.environment import belongs_to_kernel, looks_secret
from ..spec import values


def local_file(value: Any) -> str:
    """The parser of a flag that names one. A follower may start in another folder."""
    return os.path.abspath(os.path.expanduser(values.text(value)))


def inheritable_variables(*, less: tuple[str, ...] = ()) -> dict[str, str]:
    """For a job's processes on this machine. `less` are prefixes of further names to leave out."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (belongs_to_kernel(name) or looks_secret(name, value) or name.startswith(less))
    }


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asking a framework would take seconds."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    present = [str(index) for index in range(sum(line.startswith("GPU ") for line in listed.splitlines()))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]
