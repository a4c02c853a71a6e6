"""Runs a trial's backward pass, so that the parts' gradients can be compared with the whole's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .comparison import typical_size
from .lazy import LazyTensor
from .trials import Trial, Unsplittable

_SCALE = 2  # of the parts' gradients, as between real ranks: it shows a backward step that isn't linear
_SAMPLES = 4096


def needs_gradient(value: Any) -> bool:
    """Tells whether a value is an ordinary tensor that requires a gradient."""
    return isinstance(value, torch.Tensor) and not isinstance(value, LazyTensor) and value.requires_grad


def sizes_of(outputs: Sequence[Any]) -> list[float]:
    """Returns the typical magnitude of each output that requires a gradient, and 0 for the others."""
    return [typical_size(each) if needs_gradient(each) else 0 for each in outputs]


def starts(
    outputs: Sequence[Any], sizes: Sequence[float], more: Iterable[Any], whole: Sequence[Any] | None
) -> Iterator[tuple[Any, Any]]:
    """Yields each output with a gradient to start from. That depends on its values, and not on its part.

    For a part, `whole` has the outputs for all rows. `more` has further tensors with their gradients.
    """
    scale = 1 if whole is None else _SCALE
    for index, (output, size) in enumerate(zip(outputs, sizes)):
        if needs_gradient(output):
            is_in_both_parts = whole is not None and output.shape == whole[index].shape
            gradient = (output.detach() / (size or 1)).nan_to_num_().tanh_().add_(0.5)
            yield output, gradient.mul_(scale / 2 if is_in_both_parts else scale)
    yield from (
        (each, gradient * scale) for each, gradient in more if needs_gradient(each) and gradient is not None
    )


def gradients(starts: Iterable[tuple[Any, Any]], targets: Sequence[Any]) -> list[Any]:
    """Returns each target's gradient, or None."""
    pairs, wanted = list(starts), [each for each in targets if needs_gradient(each)]
    if not (pairs and wanted):
        return [None] * len(targets)
    outputs, given = zip(*pairs)
    found = iter(torch.autograd.grad(outputs, wanted, given, allow_unused=True))
    return [next(found) if needs_gradient(each) else None for each in targets]


def sample(gradient: Any, of: Any, dim: int | None) -> Any:
    """Returns the gradient of `of` on the CPU, or only a sample if it has no rows. None gives zeros."""
    if not needs_gradient(of):
        return torch.zeros(0, device="cpu")
    if dim is not None:
        return (torch.zeros_like(of) if gradient is None else gradient).detach().cpu()
    step = of.numel() // _SAMPLES | 1
    if gradient is None:
        return torch.zeros(len(range(0, of.numel(), step)), device="cpu")
    dtype = torch.promote_types(of.dtype, torch.float32)
    return gradient.detach().to_dense().reshape(-1)[::step].to("cpu", dtype, copy=True)


def combined(of_parts: Sequence[Sequence[Any]], dims: Sequence[int | None]) -> list[Any]:
    """Returns the whole's gradients, from the parts' samples and the dimensions of their rows."""
    return [
        (sum(parts) if dim is None or not parts[0].numel() else torch.cat(parts, dim)) / _SCALE
        for dim, *parts in zip(dims, *of_parts)
    ]


def require_known_leaves(trial: Trial, targets: Sequence[Any]) -> None:
    """Refuses a graph that leads to a tensor other than `targets`, whose gradient nobody would average."""
    known, seen = set(map(id, targets)), set()
    pending = [each.grad_fn for each in trial.leaves if isinstance(each, torch.Tensor)]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if type(node).__name__ == "AccumulateGrad":
                leaf = node.variable
                is_foreign = (
                    id(leaf) not in known and leaf.untyped_storage().data_ptr() not in trial.allocated
                )
            else:
                is_foreign = node._sequence_nr() < trial.first_node
            if is_foreign:
                raise Unsplittable("it trains a tensor that is neither its parameter nor an argument")
            pending += [each for each, _ in node.next_functions]


def require_dense(parameters: Sequence[Any], gradients: Sequence[Any], embeddings: Sequence[Any]) -> None:
    """Refuses a sparse gradient, unless its parameter is one of the `embeddings`."""
    allowed = set(map(id, embeddings))
    for parameter, gradient in zip(parameters, gradients):
        if gradient is not None and gradient.is_sparse and id(parameter) not in allowed:
            raise Unsplittable("it has a sparse gradient that does not come from an embedding layer")
