"""Defines the job's `Sender`, which sends a token for each object that the kernel already has."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from ..graph.reducers import arrays, mapped_files, tensors
from ..graph.reducers.table import REDUCERS
from ..graph.reduction import RECEIVER, Invoke, Reduction, itself
from ..graph.reduction import Receiver as BaseReceiver
from ..graph.sender import Reducer, Sender
from . import one_process
from .baseline import Baseline, Token
from .in_place.tensors import Addresses, Memory, TensorMemory, memory_of
from .shipped import Shipped
from .unavailable import Unavailable, without_graph

if TYPE_CHECKING:
    from .shards.saving import ShardSaver


def _reduce_array(sender: JobSender, array: Any) -> Reduction:
    if not arrays.has_plain_elements(type(array)) or array.dtype.hasobject:
        return NotImplemented
    if (as_file := mapped_files.reduce_as_file(sender, array)) is not NotImplemented:
        make, args, *_ = arrays.reduce_elements(sender, array)
        copy = Invoke(make, *args)  # a fallback, since the file may not come back
        return arrays.with_attributes(array, (mapped_files.mapped_if_equal, (as_file[1], copy)))
    place = type(array) is sys.modules["numpy"].ndarray and sender.place_in_kernel(array)
    if not place or place[0] in sender.accelerated:
        return arrays.reduce_elements(sender, array)
    return _array_view, (RECEIVER, place, array.dtype, array.shape, array.strides, array.flags.writeable)


def _reduce_tensor(sender: JobSender, tensor: Any) -> Reduction:
    if tensor.grad_fn is not None and type(tensor) is sys.modules["torch"].Tensor:
        return without_graph, (tensor.detach(),)
    is_bare = type(tensor) is sys.modules["torch"].Tensor and not vars(tensor)
    if not (place := is_bare and sender.place_in_kernel(tensor)):
        return tensors.reduce_tensor(sender, tensor)
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad
    return tensors.with_autograd(tensor, (_tensor_view, (RECEIVER, place, *layout)))


def _reduce_pending(sender: JobSender, tensor: Any) -> Reduction:
    from .shards.layouts import awaited

    data = awaited(tensor, sender.is_cut_short).detach()
    return (itself if tensor.grad_fn is None else without_graph), (data,)


def _reduce_lazy(sender: Sender, tensor: Any) -> Reduction:
    """Sends a split call's large output as a plain tensor, if the ranks have gathered it."""
    if tensor.is_gathered:
        return itself, (tensor.whole(),)
    where = "" if sender.holder.startswith("<") else f" in `{sender.holder}`"
    why = "was spread over the ranks when the job ended, so it did not come back. Call the model again here."
    return Unavailable, (f"The model's output{where} {why}",)


def _reduce_mesh(sender: Sender, mesh: Any) -> Reduction:
    """Leaves out only the mesh, so that a library's object that holds it still comes back."""
    where = "" if sender.holder.startswith("<") else f" in `{sender.holder}`"
    return Unavailable, (f"The device mesh{where} joined the job's ranks, so it did not come back.",)


def _reduce_device(sender: Sender, device: Any) -> Reduction:
    """Sends only a device's type, since the GPU that the cell chose may not exist in the kernel."""
    return NotImplemented if device.type in ("cpu", "meta") else (_device, (device.type,))


def _reduce_figure(sender: Sender, figure: Any) -> Reduction:
    """Detaches a figure from pyplot, which would otherwise show it under whichever cell runs next."""
    make, args, state, *rest = figure.__reduce_ex__(5)
    return make, args, {**state, "_restore_to_pylab": False}, *rest


def _reduce_workers(sender: Sender, iterator: Any) -> Reduction:
    """Sends None for a DataLoader's persistent workers, so that the kernel's loader starts its own."""
    if getattr(iterator, "_persistent_workers", False):
        return type(None), ()
    return REDUCERS["torch._MultiProcessingDataLoaderIter"](sender, iterator)


class JobSender(Sender):
    reducers: ClassVar[dict[str, Reducer]] = {
        "numpy.ndarray": _reduce_array,
        "torch.Tensor": _reduce_tensor,
        "torch.AsyncCollectiveTensor": _reduce_pending,
        "jupyter_dtrain.LazyTensor": _reduce_lazy,
        "torch.device": _reduce_device,
        "torch._MultiProcessingDataLoaderIter": _reduce_workers,
        "torch.DeviceMesh": _reduce_mesh,
        "torch.DistributedDataParallel": one_process.unwrap("module"),
        "torch.OptimizedModule": one_process.unwrap("_orig_mod"),
        "matplotlib.Figure": _reduce_figure,
        **one_process.REDUCERS,
    }

    def __init__(
        self,
        receiver: BaseReceiver,
        baseline: Baseline,
        shipped: Shipped,
        gone: Iterable[Token],
        shards: ShardSaver | None,
        is_cut_short: bool,
    ) -> None:
        """Replaces the baseline's objects by tokens, except those in `gone`, which travel whole."""
        super().__init__(receiver.namespace, receiver.workdir)
        self.stand_ins.update({key: (..., token) for key, token in baseline.tokens.items()})
        for token in gone:
            del self.stand_ins[id(baseline.objects[token])]
        self._shards, self.is_cut_short = shards, is_cut_short
        sharded = shards.originals if shards else {}
        self.stand_ins.update({key: (..., token) for key, token in sharded.items()})
        # The kernel's tensor that each sharded one comes back as, by the sharded one's id.
        self.unsharded = {key: baseline.objects[token] for key, token in sharded.items()}
        # The kernel's memory for these does not end up as the job's, so views of it can't refer to it.
        self.accelerated, different = set(shipped.accelerated), {*shipped.compacted, *sharded.values()}
        memories = [(each, token) for token, each in baseline.memories.items() if token not in different]
        self._addresses = Addresses([*memories, *filter(None, (_as_moved(*each) for each in memories))])

    def intercept(self, value: Any) -> Reduction:
        return self._shards.reduce(value) if self._shards else NotImplemented

    def once(self, original: object, function: Any, *args: object) -> Any:
        return original if id(original) in self.stand_ins else super().once(original, function, *args)

    def place_in_kernel(self, value: Any) -> tuple[Token, int, int] | None:
        """Returns the token, offset and size of the shipped memory that an array or tensor views."""
        memory = memory_of(value)
        found = memory and self._addresses.holder_of(memory)
        return (*found, memory.extent().size) if memory and found else None


def _as_moved(memory: Memory, token: Token) -> tuple[Memory, Token] | None:
    has_moved = isinstance(memory, TensorMemory) and memory.has_moved()
    if has_moved and memory.value.stride() == memory.view.stride():
        return TensorMemory(memory.value), token
    return None


def _bytes(receiver: Any, place: tuple[Token, int, int]) -> Any:
    token, offset, size = place
    receiver.look_up(token)
    return receiver.baseline.memory_of(token).bytes_at(offset, size)


def _array_view(receiver: Any, place: tuple[Token, int, int], *layout: Any) -> Any:
    flat = _bytes(receiver, place)
    return arrays._ndarray(flat.numpy() if hasattr(flat, "numpy") else flat, *layout)


def _tensor_view(
    receiver: Any, place: tuple[Token, int, int], dtype: Any, shape: Any, strides: Any, requires_grad: bool
) -> Any:
    flat = sys.modules["torch"].as_tensor(_bytes(receiver, place))
    return flat.view(dtype).as_strided(shape, strides).detach().requires_grad_(requires_grad)


def _device(kind: str) -> Any:
    __import__("torch")
    return tensors.own_device(kind)
