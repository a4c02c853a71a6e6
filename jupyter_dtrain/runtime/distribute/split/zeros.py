"""Gives other values to a model's zeros for a check, since a gate or a layer at zero hides mixing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .holders import has_elements
from .models import Call

_NEARLY_ZERO = 1e-3


def zeros_of(call: Call) -> list[Any]:
    """Returns the tensors that are nearly zero and could be a factor, so no biases or running means."""
    own_layers = [each for each in call.module.modules() if not type(each).__module__.startswith("torch.nn.")]
    tensors = [
        *(each for name, each in call.module.named_parameters() if not name.endswith("bias")),
        *(buffer for each in own_layers for buffer in each.buffers(recurse=False)),
        *(each for each in call.leaves if _is_writable(each) and each.numel() == 1),
    ]
    zeros = [each for each in tensors if _is_writable(each) and _is_nearly_zero(each.data)]
    return list({each.data_ptr(): each for each in zeros}.values())


@contextlib.contextmanager
def replaced(zeros: Sequence[Any]) -> Iterator[None]:
    """Fills the tensors with ordinary values for the length of a block, without autograd noticing."""
    saved, generator = [(each.data, each.data.clone()) for each in zeros], torch.Generator().manual_seed(0)
    try:
        for data, _ in saved:
            numbers = torch.rand(data.shape, generator=generator, device="cpu")
            inputs = data[0].numel() if data.ndim > 1 else 1
            data.copy_(numbers / 2 + 0.25 if inputs == 1 else (numbers - 0.5) * 2 / inputs**0.5)
        yield
    finally:
        for data, old in saved:
            data.copy_(old)


def _is_writable(value: Any) -> bool:
    if not (isinstance(value, torch.Tensor) and has_elements(value) and value.is_floating_point()):
        return False
    return bool(
        value.numel() and value.element_size() > 1 and all(value.stride()) and not value.is_inference()
    )


def _is_nearly_zero(tensor: Any) -> bool:
    return all(abs(float(each)) <= _NEARLY_ZERO for each in torch.aminmax(tensor))
