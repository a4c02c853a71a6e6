"""Notices when the ranks' tensors differ, which would make them train on a mixture of different batches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..group import OutOfStepError, world
from .holders import has_elements

_SAMPLES, _MOST_TENSORS = 16, 8
_TOLERANCE = 0.02  # what the ranks compute for themselves may differ by rounding, most of all on GPUs

Digest = list[list[float]]


def is_due(count: int) -> bool:
    """Tells whether to compare at the `count`th call or pass. Reading a tensor waits for the GPU."""
    return count <= 8 or count % 17 == 0  # a prime, so that no part of a step is always skipped


def digest(values: Iterable[Any]) -> Digest:
    """Returns a few numbers for each tensor among `values`, which depend on its elements and their order."""
    tensors = [each for each in values if isinstance(each, torch.Tensor) and has_elements(each)]
    digests = []
    for tensor in tensors[:: 1 + len(tensors) // _MOST_TENSORS]:
        flat = tensor.detach().reshape(-1)
        if flat.numel() and not (flat.is_complex() or flat.is_quantized):
            digests.append(flat[:: flat.numel() // _SAMPLES | 1].double().tolist())
            if flat.numel() > _SAMPLES:  # a sample alone may hit only padding or background
                parts = flat[: flat.numel() // _SAMPLES * _SAMPLES].view(_SAMPLES, -1)
                digests.append(torch.linalg.vector_norm(parts.float(), 1, dim=1).tolist())
    return digests


def are_equal(digests: Sequence[Digest]) -> bool:
    return all(len(each) == len(digests[0]) and all(map(_is_close, each, digests[0])) for each in digests)


def require_equal(what: str, values: Iterable[Any]) -> None:
    """Raises `OutOfStepError` if the ranks differ on the tensors among `values`. `what` names them."""
    if not are_equal(world().exchange(f"compares {what}", digest(values))):
        raise OutOfStepError(f"they differ on {what}")


def _is_close(ours: list[float], theirs: list[float]) -> bool:
    scale = max((abs(each) for each in theirs if math.isfinite(each)), default=0)
    is_integer = all(each.is_integer() for each in ours + theirs)
    allowed = 0 if is_integer and scale < 1 << 20 else _TOLERANCE * scale + 1e-6
    return len(ours) == len(theirs) and not any(
        abs(first - second) > allowed or math.isnan(first) != math.isnan(second)
        for first, second in zip(ours, theirs)
    )
