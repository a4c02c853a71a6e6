"""Describes an outermost module, and one call of it, in the terms that decide how the call is split."""

from __future__ import annotations

import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import padding, trees
from .gradients import GradientAverager
from .holders import Entry, Reachable

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SETTINGS = (bool, int, float)
_BATCH_SIZE = re.compile(r"batch|^(b|bs|bsz)$", re.IGNORECASE)
_IDLE_CALLS = 200  # of other models, after which a description may be dropped
_RATES = ("p", "dropout")  # the only settings of torch's own layers that switch something on


class Model:
    """Holds what is known about a module. It does not refer to the module, which can therefore be freed."""

    def __init__(self, module: Any) -> None:
        hasattr(module, "forward")  # TorchScript stores a method at its first use, which is no state
        found = reachable_from(module)
        self._attributes = [vars(each) for each in found.modules if "_modules" in vars(each)]  # not if traced
        self._structure = self._read_structure()
        own = (parameter for each in found.modules for parameter in each._parameters.values())
        self.parameters = list({id(each): each for each in own if each is not None}.values())
        self.sparse = [each.weight for each in found.modules if vars(each).get("sparse") is True]
        self.layer_count = sum(any(True for _ in each.parameters(recurse=False)) for each in found.modules)
        self.has_bags = any(isinstance(each, torch.nn.EmbeddingBag) for each in found.modules)
        self._computes_a_weight = isinstance(module, torch.nn.utils.parametrize.ParametrizationList)
        self.name = _name_of(module) if self.parameters else ""
        # The attributes, globals and dictionary items that a call reads tensors from, or sets.
        self.state: list[Entry] = []
        self.add_state([entry for entry in found.entries if self._holds_tensors(entry)])
        libraries = {id(vars(each)) for each in found.modules if type(each).__module__.startswith("torch.")}
        self._settings = [
            entry
            for entry in found.entries
            if type(entry.get()) in _SETTINGS and (id(entry.holder) not in libraries or entry.key in _RATES)
        ]
        self.kinds: dict[Hashable, Any] = {}
        self.row_dim: int | None = None  # of its first batch, in the latest plan
        self.misses = 0  # consecutive calls that left their plan
        self._last_use = 0
        self.has_lazy_outputs = False
        # Also set once a call has compiled something.
        self.is_compiled = hasattr(module, "_orig_mod") or bool(getattr(module, "_compiled_call_impl", None))
        self._averager: GradientAverager | None = None

    @classmethod
    def of(cls, module: Any) -> Model:
        """Returns the module's description, which is made anew if its layers or hooks have changed."""
        model, now = _models.get(id(module)), next(_uses)
        if model is None and module not in _described:
            # A module's own hook or bound method leads from its description back to it, and keeps it alive.
            for key in [key for key, each in list(_models.items()) if each._last_use + _IDLE_CALLS < now]:
                _forget(key)
            _described[module] = True
            weakref.finalize(module, _forget, id(module)).atexit = False
        if model is None or model._structure != model._read_structure():
            _forget(id(module))
            model = _models[id(module)] = cls(module)
        model._last_use = now
        return model

    def is_worth_splitting(self, fewest_layers: int) -> bool:
        return bool(self.parameters) and self.layer_count >= fewest_layers and not self._computes_a_weight

    def add_state(self, entries: Sequence[Entry]) -> None:
        self.state = list({entry.identity: entry for entry in [*self.state, *entries]}.values())

    def add_batch_size(self, sizes: Sequence[int]) -> bool:
        """Adds integers that may be the number of rows to the model's state. Tells whether any is new."""
        found = [each for each in self._settings if type(each.get()) is int and each.get() in {*sizes} - {1}]
        count = len(self.state)
        self.add_state([each for each in found if _BATCH_SIZE.search(str(each.key))] or found)
        return len(self.state) > count

    def mode(self) -> Hashable:
        """Returns what may switch a part of the model on or off: flags, zeros and frozen parameters."""
        return (
            tuple([each.get("training") for each in self._attributes]),
            tuple([type(value) in _SETTINGS and bool(value) for value in map(Entry.get, self._settings)]),
            tuple([each.requires_grad for each in self.parameters]),
        )

    def obstacle(self) -> str:
        """Returns why no call of the model can be split at present, if there is a reason."""
        for each in self.parameters:
            if each._backward_hooks or getattr(each, "_post_accumulate_grad_hooks", None):
                return "a parameter has a gradient hook, which would see only one rank's part"
            if not each.is_leaf:
                return "its parameters are computed from other tensors"
        if any(each.get("_backward_hooks") or each.get("_backward_pre_hooks") for each in self._attributes):
            return "it has a backward hook, which would see only one rank's rows"
        return ""

    def averager(self) -> GradientAverager | None:
        """Returns the averager of the parameters that are being trained, or None if there are none."""
        trained = [each for each in self.parameters if each.requires_grad]
        if trained and (
            not self._averager or list(map(id, self._averager.parameters)) != list(map(id, trained))
        ):
            self._averager = GradientAverager(trained, [each for each in self.sparse if each.requires_grad])
        return self._averager if trained else None

    def _read_structure(self) -> list[Any]:
        """Returns a list that changes when the model's layers, parameters or numbers of hooks do."""
        structure: list[Any] = []
        for each in self._attributes:
            structure += map(id, each["_modules"].values())
            structure += [len(each.get(name, ())) for name in _HOOKS]
            for parameter in each["_parameters"].values():
                if parameter is not None:
                    structure += (
                        id(parameter),
                        type(parameter),
                        parameter.dtype,
                        parameter.device,
                        parameter.size(),
                    )
        return structure

    def _holds_tensors(self, entry: Entry) -> bool:
        """Tells whether an entry holds tensors other than the model's parameters and buffers."""
        if any(
            entry.holder is each["_buffers"] for each in self._attributes if entry.key in each["_buffers"]
        ):
            return False
        value = entry.get()
        items = value[:8] if isinstance(value, (tuple, list)) else [value]
        return any(
            isinstance(each, torch.Tensor) and not isinstance(each, torch.nn.Parameter) for each in items
        )


class Call:
    """Holds one call of a model. Its inputs are the leaves of its arguments and of the model's state."""

    def __init__(
        self, model: Model, module: Any, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.model, self.module, self.arguments = (
            model,
            module,
            (padding.padded(args, model.has_bags), kwargs),
        )
        self._forward = forward
        self.read_inputs()

    def read_inputs(self) -> None:
        """Reads the model's state, and lists its leaves after those of the arguments."""
        self._state = {index: entry.get() for index, entry in enumerate(self.model.state)}
        arguments, outline = trees.flatten(self.arguments)
        state, state_outline = trees.flatten(self._state)
        self.leaves, self.argument_count = arguments + state, len(arguments)
        self._outline = outline, state_outline

    def kind(self) -> Hashable:
        """Returns a key that is equal for calls that can be expected to be split alike."""
        leaves = tuple(map(_kind_of_leaf, self.leaves))
        return self._outline, leaves, self.model.mode(), self.module.training, torch.is_grad_enabled()

    def with_leaves(self, leaves: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        """Returns the arguments and the state, made of other leaves."""
        count = self.argument_count
        return trees.with_leaves(self.arguments, leaves[:count]), trees.with_leaves(
            self._state, leaves[count:]
        )

    def run(self, arguments: Any, state: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
        """Returns the output, and the state that the call has set. The model's state is left as it was."""
        entries = self.model.state
        try:
            for index, value in state.items():
                entries[index].set(value)
            output = self._forward(self.module, *padding.restored(arguments[0]), **arguments[1])
            return output, {
                index: entries[index].get() for index in state if entries[index].get() is not state[index]
            }
        finally:
            for index, value in self._state.items():
                entries[index].set(value)


_models: dict[int, Model] = {}
_described = WeakIdKeyDictionary()
_uses = itertools.count()


def reachable_from(module: Any) -> Reachable:
    # TorchScript keeps its layers and tensors where no attribute shows them.
    return Reachable([*module.modules(), *module.parameters(), *module.buffers()])


def _forget(key: int) -> None:
    model = _models.pop(key, None)
    if model and model._averager:
        model._averager.close()


def _kind_of_leaf(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.requires_grad, tuple([size == 1 for size in leaf.shape])
    return bool(leaf) if type(leaf) in _SETTINGS else None


def _variables(frame: Any) -> dict[str, Any]:
    """Returns a frame's variables, and clears the copy that it would keep of them before Python 3.13."""
    shown = frame.f_locals
    variables = dict(shown)
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(shown) is dict:
        shown.clear()
    return variables


def _name_of(module: Any) -> str:
    """Returns the variable that holds the module, or its path from one, or else the name of its class."""
    scopes = [vars(sys.modules["__main__"])]
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if not str(frame.f_globals.get("__name__")).startswith(("torch.", f"{__package__}.")):
            scope = _variables(frame)
            scopes += [] if issubclass(type(scope.get("self")), torch.nn.Module) else [scope]
    variables = [
        pair for scope in scopes for pair in list(scope.items()) if pair[0][0] != "_" and pair[0] != "self"
    ]
    modules = [(name, value) for name, value in variables if issubclass(type(value), torch.nn.Module)]
    paths = [name for name, value in modules if value is module] or [
        f"{name}.{path}"
        for name, value in modules
        for path, part in value.named_modules()
        if part is module and path
    ]
    return paths[0] if paths else type(module).__name__
