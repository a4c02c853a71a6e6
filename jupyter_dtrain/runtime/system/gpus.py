"""Lists a node's GPUs and reads their load. Uses nvidia-smi, since a faulty driver hangs its caller."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
HIDDEN_VARIABLE = "DTRAIN_NODE_GPUS"  # the node's GPUs, in a rank that sees only its own among them

_LISTED = re.compile(r"^(?:GPU (\d+): (.*?)| +MIG (\S+) .*?)(?: \(UUID: ([^)]+)\))? *$", re.MULTILINE)
_CSV = "--format=csv,noheader,nounits"
_TIMEOUT = 30  # seconds; without persistence mode, each call first has to wake every GPU


@dataclass(frozen=True)
class Gpu:
    """Describes a whole GPU, or a MIG slice of one."""

    name: str  # as CUDA_VISIBLE_DEVICES takes it
    uuid: str
    model: str
    index: str  # the index of the whole GPU, even for a slice
    whole_uuid: str


def is_slice(name: str) -> bool:
    return name.startswith("MIG-")


def named_in(env: Mapping[str, str]) -> list[str] | None:
    """Returns the entries of CUDA_VISIBLE_DEVICES, or None if it is not set."""
    if VISIBLE_VARIABLE not in env:
        return None
    names = [name.strip() for name in env[VISIBLE_VARIABLE].split(",")]
    end = next((place for place, name in enumerate(names) if not name or name[0] == "-"), None)
    return names[:end]


def own_index(local_rank: int, count: int) -> int:
    """Returns which of the `count` GPUs that it sees is this rank's."""
    return 0 if HIDDEN_VARIABLE in os.environ else local_rank % count


class Gpus:
    """Queries the GPUs that a process with the variables `env` may use."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._names = named_in(env)
        self._program = None if self._names == [] else shutil.which("nvidia-smi")
        self._process: subprocess.Popen[str] | None = None

    def visible(self) -> list[Gpu]:
        """Returns the GPUs in the order of CUDA_VISIBLE_DEVICES. A divided GPU counts as its slices."""
        present: list[Gpu] = []
        for index, model, profile, uuid in _LISTED.findall(self._query("-L")):
            if index:
                whole = Gpu(index, uuid, model, index, uuid)
                present.append(whole)
            else:
                present = [gpu for gpu in present if gpu != whole]
                present.append(replace(whole, name=uuid, uuid=uuid, model=f"{whole.model} MIG {profile}"))
        if any(is_slice(gpu.uuid) for gpu in present):  # CUDA and nvidia-smi then number them differently
            present = [replace(gpu, name=gpu.uuid) for gpu in present]
        if self._names is None:
            return present
        return [
            gpu if is_slice(gpu.uuid) else replace(gpu, name=name)
            for name in self._names
            for gpu in present
            if name == gpu.index or gpu.uuid.startswith(name) or gpu.whole_uuid.startswith(name)
        ]

    def driver(self) -> int | None:
        """Returns the driver's branch, such as 580."""
        found = re.match(r"\d+", self._query("--query-gpu=driver_version", _CSV))
        return int(found[0]) if found else None

    def capabilities(self, gpus: Sequence[Gpu]) -> set[int]:
        """Returns the GPUs' compute capabilities, such as 75 for 7.5. An old driver reports none."""
        rows = re.findall(r"(\S+), (\d+)\.(\d)", self._query("--query-gpu=uuid,compute_cap", _CSV))
        own = {gpu.whole_uuid for gpu in gpus}
        return {int(major + minor) for uuid, major, minor in rows if uuid in own}

    def read(self) -> list[dict[str, Any]]:
        """Returns each GPU's id, load from 0 to 1, and memory and limit in bytes. A figure may be None."""
        if not self._own:
            return []
        output = self._query("--query-gpu=uuid,utilization.gpu,memory.used,memory.total", _CSV)
        rows = {
            row[0]: row[1:] for row in (line.split(", ") for line in output.splitlines()) if len(row) == 4
        }
        return [
            {
                "id": gpu.uuid,
                "load": _scaled(load, 0.01),
                "memory": _scaled(used, 1 << 20),
                "limit": _scaled(total, 1 << 20),
            }
            for gpu in self._own
            if gpu.whole_uuid in rows
            for load, used, total in [rows.get(gpu.uuid, ("", "", ""))]  # a slice has no figures of its own
        ]

    def close(self) -> None:
        self._program = None
        if self._process:
            self._process.kill()

    @functools.cached_property
    def _own(self) -> list[Gpu]:
        return self.visible()

    def _query(self, *arguments: str) -> str:
        program = self._program
        if not program or (self._process and self._process.poll() is None):  # the last query is stuck
            return ""
        with contextlib.suppress(OSError, ValueError):
            process = self._process = subprocess.Popen(
                [program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            )
            try:
                return process.communicate(timeout=_TIMEOUT)[0]
            except subprocess.TimeoutExpired:
                process.kill()
        return ""


def _scaled(text: str, unit: float) -> float | None:
    """Returns the number times `unit`, or None for the [N/A] that some GPUs report."""
    return int(text) * unit if text.isdecimal() else None
