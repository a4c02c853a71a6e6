"""Turns arguments whose rows have different lengths into padded tensors, which can be divided, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.utils import rnn


class _Packed(NamedTuple):
    """Stands for a `PackedSequence`."""

    padded: Any
    lengths: Any
    is_sorted: bool

    def arguments(self) -> list[Any]:
        return [rnn.pack_padded_sequence(self.padded, self.lengths, True, self.is_sorted)]


class _Bags(NamedTuple):
    """Stands for the two arguments of an `EmbeddingBag`: all rows' indices, and where each row's begin."""

    padded: Any
    lengths: Any

    def arguments(self) -> list[Any]:
        ends = self.lengths.cumsum(0, dtype=self.lengths.dtype)
        return [self.padded[_is_used(self.lengths, self.padded.shape[1])], ends - self.lengths]


def padded(args: tuple[Any, ...], has_bags: bool) -> tuple[Any, ...]:
    """Returns positional arguments with packed sequences padded, and with `has_bags` also offsets."""
    result: list[Any] = []
    for each in args:
        if type(each) is rnn.PackedSequence:
            rows, lengths = rnn.pad_packed_sequence(each, True)
            result.append(_Packed(rows, lengths, each.sorted_indices is None))
        elif has_bags and result and (bags := _as_bags(result[-1], each)):
            result[-1] = bags
        else:
            result.append(each)
    return tuple(result)


def restored(args: tuple[Any, ...]) -> list[Any]:
    """Returns the positional arguments that `padded` was given, for the rows that `args` has."""
    return [part for each in args for part in (each.arguments() if type(each) in _PADDED else [each])]


def _as_bags(indices: Any, offsets: Any) -> _Bags | None:
    """Returns two arguments as padded rows, or None if they are not indices and their offsets."""
    for each in (indices, offsets):
        if type(each) is not torch.Tensor or each.ndim != 1 or each.dtype not in (torch.int32, torch.int64):
            return None
    lengths = offsets.diff(append=offsets.new_tensor([len(indices)]))
    if len(offsets) < 2 or offsets[0] != 0 or lengths.min() < 0 or offsets.device != indices.device:
        return None
    is_used = _is_used(lengths, int(lengths.max()))
    return _Bags(indices.new_zeros(is_used.shape).masked_scatter_(is_used, indices), lengths)


def _is_used(lengths: Any, width: int) -> Any:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


_PADDED = (_Packed, _Bags)
