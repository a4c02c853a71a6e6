"""Reads and overwrites the state that objects keep in native code, where no member shows it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ...graph import gymnasium_envs
from ...graph.introspection import find_by_kind, per_class
from ...graph.reducers import compiled, keras_objects
from ...graph.reducers.attributes import dropped_attributes, put_attributes


class Access(NamedTuple):
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    lacks_attributes: bool = False  # the state omits the attributes that the user gave the object


class _WithAttributes(NamedTuple):
    state: Any
    attributes: dict[str, Any]


@per_class
def access_for(cls: type) -> Access | None:
    """Returns the accessors for a class whose `__setstate__` is missing, or unfit for a live object."""
    return find_by_kind(_ACCESS, cls)


def split(value: Any) -> tuple[Any, Any]:
    """Returns how the object is constructed, which can't be changed in place, and its state, which can."""
    if access := access_for(type(value)):
        state = access.get(value)
        return None, _with_attributes(value, state) if access.lacks_attributes else state
    try:
        reduction = value.__reduce_ex__(5)
    except Exception:
        return None, None
    if isinstance(reduction, str):
        return None, None
    if len(reduction) > 2 and reduction[2] is not None and hasattr(type(value), "__setstate__"):
        recipe = (*reduction[:2], *(each and list(each) for each in reduction[3:5]))
        return recipe, _with_attributes(value, reduction[2])
    return (*reduction[:3], *(each and list(each) for each in reduction[3:5])), None


def put(value: Any, state: Any) -> None:
    if type(state) is _WithAttributes:
        put(value, state.state)
        put_attributes(value, state.attributes)
    elif access := access_for(type(value)):
        access.put(value, state)
    else:
        value.__setstate__(state)


def _with_attributes(value: Any, state: Any) -> Any:
    if gymnasium_envs.is_environment(value):  # an environment is compared by its members
        return state
    attributes = dropped_attributes(value, state)
    return _WithAttributes(state, attributes) if attributes else state


def _put_all(target: Any, state: Any) -> None:
    target[:] = state


def _put_elements(array: Any, state: Any) -> None:
    array[...] = state


def _put_frame(frame: Any, state: Any) -> None:
    """Replaces a frame's contents as pandas itself does for `inplace=True`."""
    frame._update_inplace(state)
    frame.attrs = state.attrs
    for name in frame._metadata:
        object.__setattr__(frame, name, getattr(state, name, None))


def _put_bits(generator: Any, state: Any) -> None:
    generator.bit_generator.state = state


def _put_array(array: Any, state: Any) -> None:
    _put_all(array, type(array)(array.typecode, state))


def _shallow(frame: Any) -> Any:
    return sys.modules["pandas"].core.generic.NDFrame.copy(frame, deep=False)


_ACCESS = {
    "builtins.bytearray": Access(bytes, _put_all),
    "array.array": Access(lambda array: array.tobytes(), _put_array),
    "numpy.ndarray": Access(lambda array: array.view(), _put_elements, lacks_attributes=True),
    "numpy.Generator": Access(lambda generator: generator.bit_generator.state, _put_bits),
    "numpy.RandomState": Access(lambda it: it.get_state(legacy=False), lambda it, state: it.set_state(state)),
    "torch.Generator": Access(lambda it: it.get_state(), lambda it, state: it.set_state(state)),
    "torch.ScriptModule": Access(compiled.state_of, compiled.put_state),
    "pandas.NDFrame": Access(_shallow, _put_frame, lacks_attributes=True),
    "pandas.Index": Access(lambda it: list(it.names), lambda it, names: setattr(it, "names", names)),
    "keras.KerasSaveable": Access(keras_objects.state_of, keras_objects.put_state),
    **dict.fromkeys(
        ["keras.Variable", "tensorflow.Variable"],
        Access(lambda it: it.numpy(), lambda it, state: it.assign(state)),
    ),
}
