"""What several backends need to know of the user's own machine."""

from __future__ import annotations

import os
import shutil
import subprocess
from typing import Any

from ..spec import values


def local_file(value: Any) -> str:
    """The parser of a flag that names one. A follower may start in another folder."""
    return os.path.abspath(os.path.expanduser(values.text(value)))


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
