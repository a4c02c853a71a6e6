"""Takes a batch from a TensorDataset by indexing each tensor once, which is faster than sharing the work."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

_UNSIGNED = (torch.uint8, torch.bool)  # `index_select` lacks the wider ones


def can_select(dataset: Any, collate: Any) -> bool:
    """Tells whether indexing the dataset's tensors gives the batch that `collate` would."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_plain = type(dataset) is TensorDataset and collate is default_collate
    return is_plain and all(map(_stacks_as_it_selects, dataset.tensors))


def select(dataset: Any, collate: Any, indices: Any) -> list[Any] | None:
    """Returns the batch that torch would collate row by row, or None if torch must do that itself."""
    if type(indices) is not list or not can_select(dataset, collate):
        return None
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if not indices or not all(type(index) is int for index in indices):
        return None
    if min(indices) < 0 or max(indices) >= min(map(len, dataset.tensors)):
        return None
    rows = torch.tensor(indices, device="cpu")
    return [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]


def _stacks_as_it_selects(tensor: Any) -> bool:
    """Tells whether `index_select` gives the same tensor as stacking the rows would."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_common = not tensor.is_quantized and (tensor.dtype.is_signed or tensor.dtype in _UNSIGNED)
    return is_common and (tensor.dim() <= 2 or tensor.is_contiguous())  # or `stack` may keep the strides
