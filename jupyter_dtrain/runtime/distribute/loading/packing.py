"""Turns samples and batches into bytes for the other ranks."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Set
from typing import Any

import torch


def pack(value: Any, held: Set[int] | None = None) -> bytes:
    """Returns bytes for `pickle.loads`, or empty bytes if a copy can't replace the value.

    `held` is given for samples that the kernel would not copy. It has the ids of the dataset's own objects,
    which the code may change through the batch. A value that refers to one, or that needs gradients, can't be
    replaced.
    """
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 5)
    reduce = _reduce_tensor if held is None else _reduce_without_gradient
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: reduce, torch.nn.Parameter: reduce}
    try:
        pickler.dump(value)
    except Exception:
        return b""
    return b"" if held and not held.isdisjoint(pickler.memo.copy()) else stream.getvalue()


def can_unpack(content: bytes) -> bool:
    try:
        pickle.loads(content)
    except Exception:
        return False
    return True


def _reduce_without_gradient(tensor: Any) -> Any:
    if tensor.requires_grad:
        raise pickle.PicklingError("a copy would pass on no gradient")
    return _reduce_tensor(tensor)


def _reduce_tensor(tensor: Any) -> Any:
    """Reduces a tensor to its own elements. torch would pickle all of the tensor that it is a view of."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_plain or tensor.requires_grad or vars(tensor) or not tensor.numel():
        return tensor.__reduce_ex__(5)
    order = None
    if not tensor.is_contiguous():  # kept, since a convolution's rounding depends on the memory format
        by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        tensor, order = (
            tensor.permute(by_stride).contiguous(),
            list(map(by_stride.index, range(tensor.dim()))),
        )
    elements = pickle.PickleBuffer(tensor.cpu().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy())
    return _tensor, (elements, tensor.dtype, tuple(tensor.shape), order, tensor.device.type)


def _tensor(elements: bytearray, dtype: Any, shape: tuple[int, ...], order: Any, device: str) -> Any:
    tensor = torch.empty(shape, dtype=dtype, device=device)  # aligned as torch's own, so it rounds alike
    tensor.view(-1).copy_(torch.frombuffer(elements, dtype=dtype))
    return tensor.permute(order) if order else tensor
