"""Reduces the Gymnasium environments whose own pickle, `EzPickle`, keeps only the constructor's arguments."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...errors import DTrainError
from .fingerprints import fingerprint
from .introspection import is_kind
from .reducers.instances import reduce_attributes
from .reduction import Reduction, add_attributes, then
from .sender import Sender

KINDS = {"gymnasium.EzPickle", "gym.EzPickle"}
_HANDLES = {"_thread.lock", "_thread.RLock", "_io._IOBase"}


def reduce_environment(sender: Sender, env: Any) -> Reduction:
    """Sends all attributes. The constructor remakes those that can't travel, such as a simulator."""
    if type(env).__getstate__.__qualname__ != "EzPickle.__getstate__":
        return NotImplemented
    if not (left := _unpicklable_attributes(env)):
        return reduce_attributes(env)
    attributes = {name: member for name, member in vars(env).items() if name not in left}
    attributes.update(step_guard(env))
    return then(_constructed, (type(env), env.__getstate__()), add_attributes, attributes)


def step_guard(value: Any) -> dict[str, Any]:
    """Returns attributes that make `step` raise until `reset`, if the episode can't travel."""
    if not (is_environment(value) and loses_episode(value)):
        return {}
    return {"step": partial(_refuse_step, type(value).__name__), "reset": partial(_reset, value)}


def is_environment(value: object) -> bool:
    return is_kind(type(value), KINDS)


def loses_episode(env: Any) -> bool:
    """Returns whether the environment has begun an episode in a simulator that can't be sent."""
    return vars(env).get("_np_random") is not None and any(_unpicklable_attributes(env).values())


def _unpicklable_attributes(env: Any) -> dict[str, bool]:
    """Returns the attributes that can't travel: True for a simulator, False for a lock or a file."""
    return {
        name: is_simulator
        for name, member in vars(env).items()
        if (is_simulator := fingerprint(member, id(env).__eq__).has_native_state)
        or is_kind(type(member), _HANDLES)
    }


def _constructed(cls: Any, arguments: dict[str, Any]) -> Any:
    return cls(*arguments["_ezpickle_args"], **arguments["_ezpickle_kwargs"])


def _refuse_step(name: str, *args: object, **options: object) -> None:
    raise DTrainError(
        f"The episode of this {name} stayed in its simulator, in another process. Call reset()."
    )


def _reset(env: Any, /, *args: object, **options: object) -> Any:
    del env.step, env.reset
    return env.reset(*args, **options)
