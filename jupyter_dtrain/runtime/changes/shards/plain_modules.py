"""Takes from modules and optimisers what FSDP and tensor parallelism have added to them."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

from ...graph.introspection import closure_of, is_kind, kinds_of
from ..in_place import members
from .index import TENSOR, Layout
from .layouts import ShardedValue, dtype_name, users_attributes

WRAPPER = "torch.FullyShardedDataParallel"
_PACKAGES = tuple(f"torch.distributed.{each}" for each in ("fsdp", "tensor", "_tensor", "_composable"))
_MARKS = ("__composable_api_", "_is_fsdp_managed", "_fsdp_use_orig", "_fsdp_ignored", "_distribute_module_")


class PlainModules:
    """Makes modules plain until `undo` closes. Their parameters stay `DTensor`s or become `ShardedValue`s."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self.flattened: dict[int, tuple[Any, ShardedValue]] = {}  # FSDP1's parameters and values, by id
        self.states: list[ShardedValue] = []  # what optimisers now hold for those parameters
        self._flat: dict[int, list[tuple[ShardedValue, slice]]] = {}  # what each flat parameter holds, by id

    def make(self, modules: Iterable[Any], optimisers: Iterable[Any]) -> None:
        for module in modules:
            if is_wrapper(module):
                self._unflatten(module)
            else:
                self._strip(module)
        for optimiser in optimisers if self.flattened else ():
            self._unflatten_state(optimiser)

    def _changing(self, value: Any) -> Any:
        self._undo.callback(members.write, value, members.read(value))
        return value

    def _strip(self, module: Any) -> None:
        own = vars(self._changing(module))
        if "torch.FSDPModule" in kinds_of(type(module)):
            self._reshard(module._get_fsdp_state())
            added, original = type(module).__bases__
            assert "torch.FSDPModule" in kinds_of(added)
            object.__setattr__(module, "__class__", original)
        tables = [each for name, each in own.items() if "hooks" in name and isinstance(each, dict)]
        hooks = {key for table in tables for key, hook in table.items() if _was_added(hook)}
        for table in (each for each in tables if hooks & each.keys()):
            for key in hooks & self._changing(table).keys():
                del table[key]
        for name, each in list(own.items()):
            if name.startswith(_MARKS) or (type(each) is MethodType and _was_added(each)):
                del own[name]
        for name, child in list(own.get("_modules", {}).items()):
            if is_wrapper(child):
                self._changing(own["_modules"])[name] = unwrapped(child)

    def _reshard(self, state: Any) -> None:
        """Puts the sharded parameters back, since a forward pass may leave gathered copies in their place."""
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for parameter in (each for group in groups if group for each in group.fsdp_params):
            if parameter.sharded_state.name != "SHARDED":
                info = parameter._module_info
                shared = zip(info.shared_modules, info.shared_param_names)
                for module, name in ((info.module, info.param_name), *shared):
                    self._set(module, name, parameter.sharded_param)

    def _set(self, module: Any, name: str, parameter: Any) -> None:
        self._changing(module._parameters)[name] = parameter
        vars(self._changing(module)).pop(name, None)

    def _unflatten(self, wrapper: Any) -> None:
        """Gives the modules inside an FSDP1 wrapper the parameters that its flat parameter holds."""
        self._restore_buffers(wrapper)
        if not (handle := wrapper._handle):
            return
        flat = handle.flat_param
        self._changing(wrapper._fsdp_wrapped_module._parameters).pop("_flat_param", None)
        shard = getattr(flat, "_local_shard", flat).detach()
        gradient = getattr(flat, "_saved_grad_shard", flat.grad)
        count, place = (handle.world_size, handle.rank) if handle.uses_sharded_strategy else (1, 0)
        group, pieces = f"flat {handle.process_group.group_name}", self._flat.setdefault(id(flat), [])
        for number, (info, at) in enumerate(zip(flat._param_infos, flat._shard_param_infos)):
            shape, start, length = list(flat._shapes[number]), at.offset_in_shard or 0, at.numel_in_shard or 0
            strides = [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
            if hasattr(flat, "_contiguities") and not flat._contiguities[number]:
                strides = list(flat._strides[number])
            first, piece = at.intra_param_start_idx, slice(start, start + length)
            layout = Layout(shape, dtype_name(shard), group, count, strides)
            ranges = [[(first, first + length)] if length else []]
            value = ShardedValue(layout, place, ranges, {TENSOR: shard[piece]})
            value.is_parameter, value.is_copy = True, handle.rank != place
            if flat._params:  # use_orig_params
                parameter = flat._params[number]
                value.requires_grad, value.attributes = parameter.requires_grad, users_attributes(parameter)
                own = _if_size(parameter.grad, length)
            else:
                parameter, value.requires_grad = value, flat.requires_grad
                own = _if_size(gradient, len(shard), piece)
            value.gradient = value.with_items({} if own is None else {TENSOR: own})
            self.flattened[id(parameter)] = parameter, value
            pieces.append((value, piece))
            self._set(info.module, info.param_name, parameter)
        for info in flat._shared_param_infos:
            self._set(info.module, info.param_name, info.prim_module._parameters[info.prim_param_name])

    def _restore_buffers(self, wrapper: Any) -> None:
        """Undoes the cast of the buffers by mixed precision, whose other casts end with FSDP."""
        dtypes = wrapper._buffer_name_to_orig_dtype if wrapper.mixed_precision.buffer_dtype else {}
        for path, buffer in sys.modules["torch"].nn.Module.named_buffers(wrapper):
            dtype = dtypes.get(sys.modules["torch.distributed.fsdp._common_utils"].clean_tensor_name(path))
            if dtype and dtype != buffer.dtype:
                self._undo.callback(setattr, buffer, "data", buffer.data)
                buffer.data = buffer.data.to(dtype)

    def _unflatten_state(self, optimiser: Any) -> None:
        """Gives an optimiser whole parameters and their states, in place of FSDP1's flat pieces."""
        if "param_groups" not in vars(optimiser):  # it wraps another optimiser
            return
        states = self._changing(optimiser.state)
        for group in optimiser.param_groups:
            parameters = []
            for parameter in group["params"]:
                if id(parameter) in self._flat:
                    state, size = states.pop(parameter, {}), parameter._sharded_size.numel()
                    for value, piece in self._flat[id(parameter)]:
                        parameters.append(value)
                        states[value] = _state_of(value, state, size, piece)
                        self.states.append(states[value])
                    continue
                parameters.append(parameter)
                if id(parameter) in self.flattened:
                    value = self.flattened[id(parameter)][1]
                    size = len(value.items[TENSOR])
                    states[parameter] = _state_of(value, states.get(parameter, {}), size, slice(None))
                    self.states.append(states[parameter])
            if len(parameters) != len(group["params"]):
                self._changing(group).pop("param_names", None)
            self._changing(group["params"])[:] = parameters


def is_wrapper(value: object) -> bool:
    return is_kind(type(value), {WRAPPER})


def unwrapped(module: Any) -> Any:
    return unwrapped(module._fsdp_wrapped_module) if is_wrapper(module) else module


def _was_added(hook: Any) -> bool:
    """Returns whether a hook or a method is one of torch's for sharding, or works with a device mesh."""
    function = getattr(hook, "hook", hook) if is_kind(type(hook), {"torch._WrappedHook"}) else hook
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType:
        return False
    homes = function.__module__ or "", function.__globals__.get("__name__", "")
    has_mesh = any(is_kind(type(each), {"torch.DeviceMesh"}) for each in closure_of(function).values())
    return has_mesh or any(home.startswith(_PACKAGES) for home in homes)


def _if_size(tensor: Any, size: int, piece: slice = slice(None)) -> Any:
    """Returns a piece of a flattened tensor, or None unless the tensor has `size` elements."""
    return tensor.detach().reshape(-1)[piece] if tensor is not None and tensor.numel() == size else None


def _state_of(parameter: ShardedValue, state: dict[str, Any], size: int, piece: slice) -> ShardedValue:
    value = parameter.with_items({})
    value.is_state = True
    for name, item in state.items():
        is_tensor = sys.modules["torch"].is_tensor(item)
        if item is None or type(item) in (bool, int, float) or (is_tensor and not item.dim()):
            value.items[name] = item
        elif is_tensor and item.numel() == size:
            value.items[name] = _if_size(item, size, piece)
        else:
            value.lost = "is a part of FSDP's flat state that can't be divided among the parameters"
    return value
