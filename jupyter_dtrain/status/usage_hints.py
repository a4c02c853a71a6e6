"""What a job's readings suggest: GPUs that sit idle, and memory that nears its limit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..runtime.protocol.events import Event
from ..runtime.protocol.launch import Launch
from ..snapshot import NodeUsage
from ..wording import numbered

_IDLE_LOAD = 0.1
_IDLE_READINGS = 30  # in a row while ranks run: five minutes, which outlasts most start-ups
_EMPTY_GPU = 0.03  # of its memory; the driver keeps a little
_FULL_MEMORY, _FULL_GPU, _FULL_CPU = 0.9, 0.95, 0.85

_UNUSED = "The GPUs of {} sit idle and empty. Move the model and its batches to dtrain.device()."
_SPARE = "Some GPUs of {} sit idle and empty. Give each a rank with --procs, or ask for fewer."
_STARVED = (
    "GPUs of {} sit idle while all cores are busy, so preparing the data may hold them up. "
    "Prepare it beforehand, or ask for more --cpus."
)
_WAITING = (
    "GPUs of {} sit idle, and may be waiting for data or for another rank. `dtrain stacks` shows where."
)
_MEMORY = "The memory of {} {} near its limit. Use fewer DataLoader workers or --procs, or a larger machine."
_GPU_MEMORY = (
    "The GPU memory of {} {} near its limit. Should it run out, use a smaller batch or mixed precision."
)


@dataclass
class Symptoms:
    """Of one node."""

    idle_hint: str = ""
    short_of_memory: bool = False
    was_short_of_memory: bool = False

    def __post_init__(self) -> None:
        self._idle_for: dict[str, int] = {}  # readings, by GPU

    def note(self, reading: Event, busy_cores: float, *, ranks_run: bool) -> None:
        if "memory_free" in reading:
            self.short_of_memory = reading["memory_free"] <= (1 - _FULL_MEMORY) * reading["memory_limit"]
            self.was_short_of_memory |= self.short_of_memory
        if not (gpus := [gpu for gpu in reading.get("gpus", ()) if gpu["load"] is not None]):
            return
        self._idle_for = {
            gpu["id"]: self._idle_for.get(gpu["id"], 0) + 1
            for gpu in gpus
            if ranks_run and gpu["load"] < _IDLE_LOAD
        }
        idle = [gpu for gpu in gpus if self._idle_for.get(gpu["id"], 0) >= _IDLE_READINGS]
        if not idle:
            self.idle_hint = ""
        elif all(gpu["limit"] and (gpu["memory"] or 0) < _EMPTY_GPU * gpu["limit"] for gpu in idle):
            self.idle_hint = _UNUSED if len(idle) == len(gpus) else _SPARE
        else:
            self.idle_hint = _STARVED if busy_cores >= _FULL_CPU * reading["cores"] else _WAITING


def hints(launch: Launch, nodes: Mapping[NodeUsage, Symptoms], *, over: bool) -> tuple[str, ...]:
    """Each names all the nodes for which it holds."""
    found: dict[str, list[int]] = {}
    held = sum(node.memory for node in nodes)
    for node, symptoms in nodes.items():
        short = symptoms.was_short_of_memory if over else symptoms.short_of_memory
        full_gpu = node.gpu_memory_limit and (node.gpu_memory or 0) >= _FULL_GPU * node.gpu_memory_limit
        holding = {
            # On a shared machine it may be others who fill it.
            _MEMORY: short and 2 * held >= node.memory_limit,
            _GPU_MEMORY: full_gpu and launch.framework != "tensorflow",  # that takes it all at its start
            symptoms.idle_hint: symptoms.idle_hint,
        }
        for hint in filter(holding.get, holding):
            found.setdefault(hint, []).append(node.node)
    return tuple(
        hint.format(numbered("node", each), "came" if over else "is") for hint, each in found.items()
    )
