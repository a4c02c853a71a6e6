"""Reduces torch's tensors and optimisers with what its own pickles lose: shared storage, gradients, hooks."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from ...system.gpus import own_index
from ..memory import CHUNK, Extent, strided_span
from ..reduction import Reduction, look_up, then
from ..sender import Sender
from .instances import reduce_instance

_SMALL_STORAGE = 1 << 16
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def reduce_tensor(sender: Sender, tensor: Any) -> Reduction:
    if _is_small_view(tensor):
        memory = sender.memory(id(tensor), lambda: extent_of(tensor))
        reduction = _view, (memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad)
    else:
        reduction = tensor.__reduce_ex__(5)
    return with_autograd(tensor, reduction)


def with_autograd(tensor: Any, reduction: Reduction) -> Reduction:
    """Adds the tensor's gradient and hooks to its reduction."""
    gradient = tensor.grad if tensor.is_leaf else None
    hooks = {name: getattr(tensor, name) for name in HOOKS if getattr(tensor, name, None)}
    if len(reduction) > 2 or (gradient is None and not hooks):
        return reduction
    return then(reduction[0], reduction[1], _restore_autograd, (gradient, hooks))


def reduce_typed_storage(sender: Sender, storage: Any) -> Reduction:
    return _typed_storage, (storage._untyped_storage, storage.dtype)


def reduce_storage(sender: Sender, storage: Any) -> Reduction:
    sender.note_module("torch")
    on_cpu, size = storage.device.type == "cpu", storage.nbytes()
    where: dict[str, Any] = (
        {"address": storage.data_ptr()} if on_cpu else {"chunks": lambda: _download(_as_bytes(storage))}
    )
    memory = sender.memory(("storage", storage._cdata), lambda: Extent(storage, size, **where))
    return _storage, (memory, storage.device.type)


def reduce_module(sender: Sender, module: Any) -> Reduction:
    last = _last_hook_id(vars(module))
    if "parametrizations" in vars(module).get("_modules", ()):  # torch won't pickle its generated class
        return _new_module, (last, object.__new__, type(module)), vars(module)
    if last < 0:
        return NotImplemented
    make, args, *rest = reduce_instance(module)
    return _new_module, (last, make, *args), *rest


def reduce_optimizer(sender: Sender, optimizer: Any) -> Reduction:
    """Sends an optimiser with its hooks and a subclass's attributes, which its own pickle drops."""
    if type(optimizer).__getstate__ is not sys.modules["torch"].optim.Optimizer.__getstate__:
        return NotImplemented
    state = dict(vars(optimizer))
    scheduled = hasattr(state.get("step"), "_wrapped_by_lr_sched")
    if scheduled:
        del state["step"]
    return then(object.__new__, (type(optimizer),), _restore_optimizer, (state, scheduled))


def reduce_generator(sender: Sender, generator: Any) -> Reduction:
    return _generator, (generator.device.type, generator.get_state())


def is_plain(tensor: Any) -> bool:
    """Returns whether the tensor has elements, and they lie in memory as its strides say."""
    torch = sys.modules["torch"]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_meta or tensor.device.type == "xla":
        return False
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    if is_special or not tensor.numel():
        return False
    # FSDP frees a tensor's storage and keeps its shape.
    end = tensor.storage_offset() * tensor.element_size() + span_of(tensor)
    return bool(end <= tensor.untyped_storage().nbytes())


def span_of(tensor: Any) -> int:
    """Returns the number of bytes from the tensor's first element to the end of its last."""
    item = tensor.element_size()
    return strided_span(tensor.shape, [stride * item for stride in tensor.stride()], item)[1]


def bytes_of(tensor: Any) -> Any:
    """Returns the bytes that `span_of` counts, as a flat tensor that shares them."""
    start = tensor.storage_offset() * tensor.element_size()
    return _as_bytes(tensor.untyped_storage())[start : start + span_of(tensor)]


def extent_of(tensor: Any) -> Extent:
    size, elements = span_of(tensor), tensor.numel() * tensor.element_size()
    if tensor.is_cpu:
        extent = Extent(tensor, size, address=tensor.data_ptr())
    else:
        extent = Extent(tensor, size, chunks=lambda: _download(bytes_of(tensor)))
    if elements < size:
        extent.compact = Extent(
            tensor, elements, chunks=lambda: _download(bytes_of(tensor.detach().contiguous()))
        )
    return extent


def _is_small_view(tensor: Any) -> bool:
    """Returns whether the tensor is a slice much smaller than its storage, and so is sent without it."""
    if type(tensor) is not sys.modules["torch"].Tensor or not tensor.is_cpu or vars(tensor):
        return False
    threshold = max(_SMALL_STORAGE, 2 * tensor.numel() * tensor.element_size())
    return is_plain(tensor) and bool(tensor.untyped_storage().nbytes() > threshold)


def _as_bytes(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _download(flat: Any) -> Iterator[bytes]:
    import ctypes

    for start in range(0, len(flat), CHUNK):
        piece = flat[start : start + CHUNK].cpu()
        yield ctypes.string_at(piece.data_ptr(), len(piece))


def _storage(memory: Any, device_type: str) -> Any:
    torch = look_up("torch")
    device = own_device(device_type)
    if not len(memory):
        return torch.UntypedStorage(0, device=device)
    # Borrowed memory can't be resized, so it is used only where pages or an overlap are shared.
    borrowed = torch.frombuffer(memory, dtype=torch.uint8)
    return borrowed.to(device, copy=isinstance(memory, bytearray)).untyped_storage()


def own_device(device_type: str) -> Any:
    """Returns this rank's device of the type, or the CPU where there is none or the code may fork ranks."""
    torch = sys.modules["torch"]
    # Even is_available() starts CUDA, which a child that is forked afterwards can't use.
    if device_type == "cuda" and os.environ.get("DTRAIN_SPAWNS_RANKS", "spawn") != "spawn":
        return torch.device("cpu")
    backend = getattr(torch, device_type, None)
    if device_type == "cpu" or backend is None or not backend.is_available():
        return torch.device("cpu")
    if device_type != "cuda" or "DTRAIN_LOCAL_RANK" not in os.environ:
        return torch.device(device_type)
    torch.cuda.set_device(own_index(int(os.environ["DTRAIN_LOCAL_RANK"]), torch.cuda.device_count()))
    return torch.device("cuda")


def _typed_storage(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _view(
    memory: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    flat = sys.modules["torch"].frombuffer(memory, dtype=dtype)
    keeps_strides = len(flat) == strided_span(shape, strides, 1)[1]
    view = flat.as_strided(shape, strides) if keeps_strides else flat.view(shape)
    return view.detach().requires_grad_(requires_grad)


def _restore_autograd(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    tensor.grad, hooks = state
    for name, table in hooks.items():
        setattr(tensor, name, table)
    reserve_hook_ids(_last_hook_id(hooks))


def _last_hook_id(attributes: dict[str, Any]) -> int:
    tables = (it for name, it in attributes.items() if name.endswith("hooks") and isinstance(it, dict))
    return max((key for table in tables for key in table if isinstance(key, int)), default=-1)


def reserve_hook_ids(last: int) -> None:
    """Makes new hooks get higher ids than `last`. A reused id would silently replace a loaded hook."""
    handle = look_up("torch.utils.hooks", "RemovableHandle")
    handle.next_id = max(handle.next_id, last + 1)


def _new_module(last_hook_id: int, make: Any, *args: object) -> Any:
    reserve_hook_ids(last_hook_id)
    return make(*args)


def _restore_optimizer(optimizer: Any, saved: tuple[dict[str, Any], bool]) -> None:
    state, scheduled = saved
    optimizer.__setstate__(state)
    reserve_hook_ids(_last_hook_id(state))
    if scheduled:  # without these flags, the scheduler warns that `step` was overridden
        optimizer.step = functools.partial(type(optimizer).step, optimizer)
        optimizer.step._wrapped_by_lr_sched = optimizer._opt_called = True


def _generator(device_type: str, state: Any) -> Any:
    return sys.modules["torch"].Generator(device_type).set_state(state)


def detached(tensor: Any) -> Any:
    """Returns a view of the tensor that has no gradient, and is not of a subclass."""
    return tensor.detach().as_subclass(sys.modules["torch"].Tensor)
