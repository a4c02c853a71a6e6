"""Reduces Keras objects, whose own pickles are separate archives that lose aliases and custom classes."""

from __future__ import annotations

import io
import re
import sys
from types import FunctionType
from typing import Any

from ..reduction import Reduction, Unsendable, look_up, then
from ..sender import Sender

_SET_BY_FIT = ("history", "stop_training")
_PLAIN = (bool, int, float, str)


def reduce_saveable(sender: Sender, saveable: Any) -> Reduction:
    if reference := _within_model(sender, saveable):
        return reference
    weights = getattr(saveable, "weights", ())
    if any(sender.owners.setdefault(id(each), saveable) is not saveable for each in weights):
        raise Unsendable(
            f"a {type(saveable).__name__} that shares weights with another Keras object",
            "Build it inside the cell.",
        )
    load, (archive,) = saveable.__reduce__()
    members = _members(archive)
    custom = _custom_objects(sender, saveable, members["config.json"])
    state = (
        list(getattr(saveable, "_trainable_variables", ())) if _is_optimizer(saveable) else [],
        [each.numpy() for each in _unsaved_variables(saveable)],
        list(map(_attributes, _layers(saveable))),
    )
    return then(_load, (custom, load, members), _restore, state)


def reduce_variable(sender: Sender, variable: Any) -> Reduction:
    return _within_model(sender, variable) or NotImplemented


def state_of(saveable: Any) -> dict[str, Any]:
    """Returns what training changes in a model, a layer, an optimiser or a metric."""
    optimizer = getattr(saveable, "optimizer", None)
    is_model = isinstance(saveable, sys.modules["keras"].Model)
    built = getattr(saveable, "built", False)
    return {
        "build": saveable.get_build_config() if built and not _is_optimizer(saveable) else None,
        "compile": saveable.get_compile_config() if is_model and saveable.compiled else None,
        "trainable": [getattr(layer, "trainable", None) for layer in _layers(saveable)],
        "attributes": list(map(_attributes, _layers(saveable))),
        "values": [each.numpy() for each in _variables(saveable)],
        "optimizer": [each.numpy() for each in optimizer.variables]
        if optimizer and optimizer.built
        else None,
    }


def put_state(saveable: Any, state: dict[str, Any]) -> None:
    """Updates the object in place to the state that `state_of` read from its copy."""
    if _is_optimizer(saveable) and len(saveable.variables) != len(state["values"]):
        return  # an unbuilt optimiser is built and set along with its model
    if state["build"] and not saveable.built:
        saveable.build_from_config(state["build"])
    for layer, trainable in zip(_layers(saveable), state["trainable"]):
        if trainable is not None:
            layer.trainable = trainable
    if state["compile"] and _settings(saveable.get_compile_config()) != _settings(state["compile"]):
        with sys.modules["keras"].saving.custom_object_scope(vars(sys.modules["__main__"])):
            saveable.compile_from_config(state["compile"])
    for layer, attributes in zip(_layers(saveable), state["attributes"]):  # last, since compiling resets some
        vars(layer).update(attributes)
    _assign(_variables(saveable), state["values"])
    if state["optimizer"]:
        if not saveable.optimizer.built:
            saveable.optimizer.build(saveable.trainable_variables)
        _assign(saveable.optimizer.variables, state["optimizer"])


def _variables(saveable: Any) -> list[Any]:
    return [*getattr(saveable, "weights", ()), *_unsaved_variables(saveable)]


def _assign(variables: list[Any], values: list[Any]) -> None:
    if [tuple(each.shape) for each in variables] != [each.shape for each in values]:
        raise ValueError("the job changed the layers of a Keras model; build the model in one cell")
    for variable, value in zip(variables, values):
        variable.assign(value)


def _settings(config: Any) -> str:
    """Returns a model's compile settings, without the learning rate, which is one of its variables."""
    return re.sub(r"'(learning_rate': [\d.e-]+|shared_object_id': \d+)", "", repr(config))


def _within_model(sender: Sender, part: Any) -> Reduction:
    """Returns a reference into one of the notebook's models, for a layer, optimiser or weight of it."""
    model = sys.modules["keras"].Model
    candidates = [(each, _parts(each)) for each in sender.namespace.values() if issubclass(type(each), model)]
    for owner, parts in sorted(candidates, key=lambda candidate: -len(candidate[1])):
        index = next((index for index, each in enumerate(parts) if each is part), None)
        if index is not None:
            return None if owner is part else (_part, (owner, index, len(parts)))
    return None


def _parts(model: Any) -> list[Any]:
    optimizer = getattr(model, "optimizer", None)
    return [*_layers(model), *model.weights, *([optimizer] if optimizer else [])]


def _part(model: Any, index: int, count: int) -> Any:
    parts = _parts(model)
    if len(parts) != count:
        raise ValueError(f"Keras rebuilt {model.name} with other layers. Build it inside the cell.")
    return parts[index]


def _layers(saveable: Any) -> list[Any]:
    is_layer = isinstance(saveable, sys.modules["keras"].Layer)
    return list(saveable._flatten_layers()) if is_layer else [saveable]


def _unsaved_variables(saveable: Any) -> list[Any]:
    """Returns what an archive omits: a lone optimiser's or metric's variables, or dropout's seeds."""
    if not isinstance(saveable, sys.modules["keras"].Layer):
        return list(getattr(saveable, "variables", ()))
    return [each.state for layer in _layers(saveable) for each in getattr(layer, "_seed_generators", ())]


def _attributes(layer: Any) -> dict[str, Any]:
    """Returns what `fit` left on a model, and the plain values that the user's own constructor will reset."""
    is_own = not type(layer).__module__.startswith("keras.")
    return {
        name: value
        for name, value in vars(layer).items()
        if name in _SET_BY_FIT
        or (is_own and type(value) in _PLAIN and name[0] != "_" and name not in ("built", "compiled"))
    }


def _is_optimizer(saveable: Any) -> bool:
    return isinstance(saveable, sys.modules["keras"].Optimizer)


def _members(archive: io.BytesIO) -> dict[str, bytes]:
    """Returns an archive's files without the time of saving, which would make every submit look changed."""
    import zipfile

    with zipfile.ZipFile(archive) as opened:
        members = {name: opened.read(name) for name in opened.namelist()}
    members["metadata.json"] = re.sub(rb'("date_saved": ")[^"]*', rb"\1", members["metadata.json"])
    return members


def _custom_objects(sender: Sender, saveable: Any, config: bytes) -> dict[str, Any]:
    names = set(re.findall(r'"([\w>]+)"', config.decode()))
    known = {**sender.namespace, **{type(layer).__name__: type(layer) for layer in _layers(saveable)}}
    known.update(sys.modules["keras"].saving.get_custom_objects())
    return {
        name: known[name]
        for name in sorted(names & known.keys())
        if isinstance(known[name], (type, FunctionType)) and not known[name].__module__.startswith("keras.")
    }


def _load(custom: dict[str, Any], load: Any, members: dict[str, bytes]) -> Any:
    import zipfile

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        for name, data in members.items():
            opened.writestr(name, data)
    with look_up("keras", "saving.custom_object_scope")(custom):
        return load(archive)


def _restore(saveable: Any, state: tuple[list[Any], ...]) -> None:
    optimized, values, attributes = state
    if optimized and not saveable.built:
        saveable.build(optimized)
    for variable, value in zip(_unsaved_variables(saveable), values):
        variable.assign(value)
    for layer, plain in zip(_layers(saveable), attributes):
        vars(layer).update(plain)
