"""Parses `--accelerator`, accepting the spellings that users and vendors use for each model."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from .values import suggest

COMMON = ("gpu", "T4", "L4", "L40S", "A10", "V100", "P100", "A100", "A100-80GB", "H100", "H200", "B200")
_ALIASES = {
    "A100-40GB": "A100",
    "H100-80GB": "H100",
    "H200-141GB": "H200",
    "GPU": "gpu",
    "CUDA": "gpu",
    "": "gpu",
}
# Models are matched by pattern, since new ones keep appearing. Each backend checks which ones it has.
_MODEL = re.compile(r"gpu|TPU(-[A-Z0-9]+)*|([A-Z]+-){0,2}[A-Z]{0,5}\d{1,4}[A-Z]{0,2}(-[A-Z0-9]+)*")
_MAX_COUNT = 4096


@dataclass(frozen=True)
class Accelerator:
    type: str  # "gpu" is any GPU
    count: int = 1

    @property
    def gpus(self) -> int:
        return 0 if self.type.startswith("TPU") else self.count

    def __str__(self) -> str:
        return f"{self.type}:{self.count}" if self.count else "none"


def accelerator(value: Any) -> Accelerator:
    """Parses forms such as `A100:2`, `2xA100`, `nvidia-tesla-t4` and `none`. Raises `ValueError`."""
    words = re.sub(r"[\s_]+", "-", str(value).strip().upper())
    if words in ("NONE", "CPU"):
        return Accelerator("gpu", 0)
    if found := re.fullmatch(r"(\d+)(?:-?[X×]-?(.+))?", words):
        count, name = found[1], found[2] or ""
    else:
        name, colon, count = words.partition(":")
        count = count.strip("-") if colon else "1"
    name = re.sub(r"(NVIDIA|TESLA|AMD)-?", "", name)
    name = re.sub(r"-(\d+)G(I?B)?$", r"-\1GB", re.sub(r"^TPU(?=V)", "TPU-", name))
    name = _ALIASES.get(name, name)
    if not words or not _MODEL.fullmatch(name):
        close = suggest(name, map(str.lower, COMMON))
        raise ValueError(f"expected TYPE or TYPE:COUNT, such as A100:2, T4, or gpu:2 for any GPU.{close}")
    if not re.fullmatch(r"\d{1,4}", count) or int(count) > _MAX_COUNT:
        raise ValueError(f"expected a count after the colon, as in {name}:2.")
    return Accelerator(name, int(count))
