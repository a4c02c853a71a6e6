"""Finds the arguments of a training library that contradict a job's shape, at the submit and in a rank."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ....errors import DTrainError
from .shape import JobShape

LIGHTNING, ACCELERATE, TRANSFORMERS = "Lightning", "Accelerate", "Trainer"
TO_TRAIN_APART = "For a separate training on each rank, add --framework none."

_STARTS_PROCESSES = re.compile("_(spawn|fork|notebook)")
_IN_ONE_PROCESS = ("single_device", "dp", "SingleDeviceStrategy", "DataParallelStrategy")
_ASKS_FOR_CPU = {ACCELERATE: ("cpu",), TRANSFORMERS: ("use_cpu", "no_cuda")}


class Strategy(NamedTuple):
    """Describes a strategy of Lightning's that was given as an object."""

    name: str  # of its class
    start_method: str = "popen"

    @classmethod
    def of(cls, strategy: object) -> Strategy:
        names = [base.__name__ for base in type(strategy).__mro__]
        name = next((each for each in names if each in _IN_ONE_PROCESS), names[0])
        return cls(name, getattr(strategy, "_start_method", "popen"))


class _Contradiction(NamedTuple):
    """Holds an argument as the code wrote it, and what to write in its place."""

    written: str
    to_write: str


def problems(library: str, arguments: Mapping[str, Any], shape: JobShape) -> list[str]:
    """Returns why the library can't use the job's ranks and GPUs. `arguments` holds those that are known."""
    layout = list(_layout_problems(library, arguments, shape))
    found: list[_Contradiction] = []
    if library == LIGHTNING:
        found += [] if layout else _of_size(arguments, shape)
        found += _of_strategy(arguments.get("strategy"))
    found += _of_hardware(library, arguments, shape)
    if not found:
        return layout
    written = " and ".join(f"`{each.written}`" for each in found)
    verb, them = ("contradicts", "it") if len(found) == 1 else ("contradict", "them")
    to_write = ", ".join(dict.fromkeys(each.to_write for each in found))
    is_alone = library == LIGHTNING and is_for_one_process(arguments, shape)
    advice = f"Write `{to_write}`, or leave {them} out." + f" {TO_TRAIN_APART}" * is_alone
    return [*layout, f"{written} {verb} the job, which has {shape}. {advice}"]


def check(library: str, arguments: Mapping[str, Any], shape: JobShape) -> None:
    """Raises an error with the `problems` of the arguments, if they have any."""
    if found := problems(library, arguments, shape):
        raise DTrainError("\n".join(found))


def check_world(library: str, size: int, shape: JobShape) -> None:
    """Raises if the library has not joined all the job's ranks."""
    if size != shape.world_size:
        raise DTrainError(
            f"{library} has a world of {size} among the job's {shape.world_size} ranks. Set it up in the "
            f"job, with RANK, LOCAL_RANK and WORLD_SIZE unchanged. {TO_TRAIN_APART}"
        )


def is_for_one_process(arguments: Mapping[str, Any], shape: JobShape) -> bool:
    """Tells whether Lightning's arguments ask for a single device in all."""
    has_one_node = arguments.get("num_nodes", len(shape.procs)) == 1
    is_single = _name_of(arguments.get("strategy")) in _IN_ONE_PROCESS
    return is_single or (device_count(arguments.get("devices")) == 1 and has_one_node)


def device_count(devices: object) -> int | None:
    """Returns the number that Lightning's `devices` asks for, or None if it leaves that open."""
    if isinstance(devices, str):
        indices = [each for each in devices.split(",") if each.strip()]
        return len(indices) if "," in devices else int(devices) if devices.strip().isdecimal() else None
    if isinstance(devices, int):
        return devices if devices > 0 else None
    return len(devices) if hasattr(devices, "__len__") else None


def _layout_problems(library: str, arguments: Mapping[str, Any], shape: JobShape) -> Iterator[str]:
    """Yields the reasons why the library can't use the job's nodes and GPUs as they are arranged."""
    if library == LIGHTNING and len(set(shape.procs)) > 1:
        yield f"Lightning needs equal nodes, and the job has {shape}. Give every node the same --procs."
    if any(shape.gpus) and not all(shape.gpus):
        yield f"{library} can't join nodes that have GPUs with nodes that have none. Give all the same kind."
    chooses_backend = "gloo" in (arguments.get("ddp_backend"), arguments.get("backend"))
    if shape.shares_gpus and not (chooses_backend or isinstance(arguments.get("strategy"), Strategy)):
        yield (
            f"{library} needs a whole GPU for each rank, and this job's ranks share GPUs or have MIG slices. "
            "Leave out --procs, or ask for more GPUs."
        )


def _of_size(arguments: Mapping[str, Any], shape: JobShape) -> Iterator[_Contradiction]:
    """Yields `devices` and `num_nodes` if they differ from the job's."""
    procs, nodes = shape.procs[0], len(shape.procs)
    to_write = f"devices={procs}, num_nodes={nodes}"
    if device_count(arguments.get("devices")) not in (None, procs):
        yield _Contradiction(_written("devices", arguments), to_write)
    if arguments.get("num_nodes", nodes) != nodes:
        yield _Contradiction(_written("num_nodes", arguments), to_write)


def _of_strategy(strategy: object) -> Iterator[_Contradiction]:
    """Yields a strategy that uses only one process, or that starts its own."""
    name = _name_of(strategy)
    written = f"strategy={name}(…)" if isinstance(strategy, Strategy) else f'strategy="{name}"'
    if name in _IN_ONE_PROCESS:
        yield _Contradiction(written, 'strategy="ddp"')
    elif isinstance(strategy, Strategy) and strategy.start_method != "popen":
        yield _Contradiction(f'start_method="{strategy.start_method}"', 'start_method="popen"')
    elif _STARTS_PROCESSES.search(name):
        yield _Contradiction(written, f'strategy="{_STARTS_PROCESSES.sub("", name)}"')


def _of_hardware(library: str, arguments: Mapping[str, Any], shape: JobShape) -> Iterator[_Contradiction]:
    """Yields the arguments that ask for the CPU in a job with GPUs, or for a GPU that the job lacks."""
    unusable = ["mps", *["cpu"] * any(shape.gpus), *["gpu", "cuda"] * (shape.has_gpus is False)]
    if library == LIGHTNING and arguments.get("accelerator") in unusable:
        yield _Contradiction(_written("accelerator", arguments), 'accelerator="auto"')
    for name in _ASKS_FOR_CPU.get(library, ()):
        if arguments.get(name) and any(shape.gpus):
            yield _Contradiction(_written(name, arguments), f"{name}=False")
    if arguments.get("ddp_backend") == "nccl" and shape.has_gpus is False:
        yield _Contradiction(_written("ddp_backend", arguments), 'ddp_backend="gloo"')


def _name_of(strategy: object) -> str:
    if isinstance(strategy, Strategy):
        return strategy.name
    return strategy.lower() if isinstance(strategy, str) else ""


def _written(name: str, arguments: Mapping[str, Any]) -> str:
    value = arguments[name]
    return f"{name}={json.dumps(value) if isinstance(value, str) else value}"
