"""Averages parameters' gradients over the ranks, in buckets that can start while the backward pass runs."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..group import world
from .rows import leave

_BUCKET_BYTES = 25 << 20  # DDP's default
_numbers = itertools.count()


class GradientAverager:
    """Averages the gradients of some parameters. Buckets always start in one order, on every rank."""

    def __init__(self, parameters: Sequence[Any], sparse: Iterable[Any] = ()) -> None:
        self.parameters, self.number = parameters, next(_numbers)
        self._nodes: list[Any] = []  # kept alive, since a parameter refers to its node only weakly
        self._sparse = {id(each): each for each in sparse}
        dense = [each for each in reversed(parameters) if id(each) not in self._sparse]
        self._buckets = [_Bucket(members) for members in _divide(dense)]
        self.is_watching = self.has_finished = False
        self._started = 0
        self._arrived: list[int] | None = None  # for each bucket, in a pass that starts buckets early

    def start_early(self) -> None:
        """Starts each bucket of this pass as soon as its gradients are complete."""
        if self._arrived is None and len(self._buckets) > 1:
            self._arrived = [0] * len(self._buckets)

    def watch(self) -> None:
        """Hooks the nodes that accumulate the gradients. Unlike a tensor's hooks, these are never pickled."""
        self.is_watching = True
        if len(self._buckets) > 1:
            # A node that held this object would keep it, and so the model's memory, for ever.
            note = functools.partial(_note_arrival, weakref.ref(self))
            for index, bucket in enumerate(self._buckets):
                for parameter in bucket.parameters:
                    node = torch.autograd.graph.get_gradient_edge(parameter).node
                    self._nodes.append((node, node.register_hook(functools.partial(note, index))))

    def close(self) -> None:
        """Removes the hooks that `watch` has added."""
        while self._nodes:
            self._nodes.pop()[1].remove()

    __del__ = close

    def finish(self) -> None:
        """Starts the remaining buckets, waits for all, and sets each gradient to its mean over the ranks."""
        for bucket in self._buckets[self._started :]:
            bucket.start(is_alone=len(self._buckets) == 1)
        self._started, self._arrived, self.has_finished = 0, None, True
        for bucket in self._buckets:
            bucket.finish()
        for parameter in self._sparse.values():
            parameter.grad = _sparse_mean(parameter, parameter.grad)

    def finish_with_graph(self) -> None:
        """Averages gradients that will themselves be differentiated."""
        with torch.enable_grad():
            found = means(self.parameters, [each.grad for each in self.parameters])
        for parameter, mean in zip(self.parameters, found):
            parameter.grad = mean

    def note_arrival(self, index: int) -> None:
        """Counts a finished gradient of the bucket at `index`, and starts the next buckets that are full."""
        if self._arrived is not None:
            self._arrived[index] += 1
            for bucket in self._buckets[self._started :]:
                if self._arrived[self._started] < len(bucket.parameters):
                    break
                bucket.start()
                self._started += 1


class _Bucket:
    """Holds gradients side by side, followed by a flag for each that says whether any rank had it."""

    def __init__(self, parameters: list[Any]) -> None:
        self.parameters = parameters
        sizes = [each.numel() for each in parameters]
        with torch.inference_mode(False):
            self._memory = parameters[0].new_empty(sum(sizes) + len(sizes))
        *flat, self._flags = self._memory.split([*sizes, len(sizes)])
        self._places = [_like(place, parameter) for place, parameter in zip(flat, parameters)]
        self._work: Any = None

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def start(self, is_alone: bool = False) -> None:
        """Begins to average the gradients. `is_alone` says that the model has no other bucket."""
        group = world("gradients")
        self._flags.fill_(1)
        for index, (parameter, place) in enumerate(zip(self.parameters, self._places)):
            if parameter.grad is None:  # as for an expert that none of this rank's rows chose
                place.zero_()
                self._flags[index] = 0
            else:
                torch.div(parameter.grad, group.size, out=place)
        if is_alone and world().is_relayed(self._memory):  # all ranks are here, and nothing can overlap
            self._memory.copy_(world().reduce(self._memory))
        else:
            self._work = group.start_sum(self._memory)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def finish(self) -> None:
        """Waits for the means, and copies them into the parameters' gradients."""
        if self._work:
            self._work.wait()
        if any(each.grad is None for each in self.parameters):  # only then, as reading waits for a GPU
            for parameter, flag in zip(self.parameters, self._flags.tolist()):
                if flag and parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
        pairs = [(each.grad, place) for each, place in zip(self.parameters, self._places)]
        if present := [pair for pair in pairs if pair[0] is not None]:
            torch._foreach_copy_(*zip(*present))


def means(parameters: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    """Returns each gradient's mean over the ranks, as a differentiable tensor, or None if no rank has one."""
    group = world()
    forms = [None if each is None else (each.is_sparse, each.requires_grad, each.shape) for each in gradients]
    results: list[Any] = []
    for parameter, own, *others in zip(
        parameters, gradients, *group.exchange("computes gradients by parameters", forms)
    ):
        if not (known := [each for each in others if each]):
            results.append(None)
            continue
        are_sparse, need_gradients, shapes = zip(*known)
        if any(are_sparse):
            results.append(_sparse_mean(parameter, own))
            continue
        own = parameter.new_zeros(shapes[0]) if own is None else own
        if any(need_gradients) and not own.requires_grad:  # or a later pass would differ between the ranks
            own = own.detach().requires_grad_()
        results.append(leave(own, group, is_equal=False))
    return results


def _note_arrival(reference: weakref.ref[GradientAverager], index: int, *_: object) -> None:
    if averager := reference():
        averager.note_arrival(index)


def _like(flat: Any, parameter: Any) -> Any:
    """Returns a view of `flat` with the parameter's shape and strides, which makes copying fast."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


def _divide(parameters: Iterable[Any]) -> list[list[Any]]:
    """Returns the parameters in buckets, each of one device and type."""
    buckets: list[list[Any]] = []
    latest: dict[Any, tuple[list[Any], int]] = {}
    for parameter in parameters:
        kind = parameter.device, parameter.dtype
        bucket, size = latest.get(kind, ([], _BUCKET_BYTES))
        if size >= _BUCKET_BYTES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(parameter)
        latest[kind] = bucket, size + parameter.numel() * parameter.element_size()
    return buckets


def _sparse_mean(parameter: Any, own: Any) -> Any:
    if own is not None:
        own = (own.coalesce() if own.is_sparse else own).detach().cpu()
    parts = [each for each in world().exchange("averages a sparse gradient", own) if each is not None]
    # torch adds a sparse tensor to a dense one, but not the reverse.
    parts.sort(key=lambda each: each.is_sparse)
    return (functools.reduce(torch.add, parts) / world().size).to(parameter.device) if parts else None
