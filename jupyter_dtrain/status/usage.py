"""Folds the nodes' readings into what a job has used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..runtime.protocol.events import Event, steady_time
from ..runtime.protocol.launch import Launch
from ..snapshot import NodeUsage, Usage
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


class Meter:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._lives: dict[tuple[int, int], _Life] = {}  # by attempt and node
        self._started: set[int] = set()  # the attempts whose ranks have
        self._shown = Usage()
        self._unshown: set[int] = set()  # nodes with a reading since
        self._due = False

    def add(self, event: Event) -> None:
        """Every event of the job, those of earlier attempts too."""
        key, kind = (event["attempt"], event["node"]), event["kind"]
        if kind == "node" and event["state"] == "up":
            self._lives.setdefault(key, _Life(event["node"])).begin(event)
        if not (life := self._lives.get(key)):
            return
        life.hear(event)
        if kind == "rank":
            self._started.add(event["attempt"])
        elif kind == "usage":
            life.add(event, ranks_run=event["attempt"] in self._started)
            # Once for each round of readings, however many nodes there are, and even if one is silent.
            self._due |= life.node in self._unshown
            self._unshown.add(life.node)
            self._due |= len(self._unshown) == len(self._launch.nodes)

    def usage(self, *, over: bool) -> Usage:
        if over:
            return self._sum_up(over=True)
        if self._due:
            self._shown, self._unshown, self._due = self._sum_up(over=False), set(), False
        return self._shown

    def _sum_up(self, *, over: bool) -> Usage:
        nodes: dict[int, tuple[NodeUsage, Symptoms]] = {}
        gpu_hours: dict[tuple[int, str], float] = {}  # nodes on one machine may share a GPU
        for (attempt, node), life in sorted(self._lives.items()):
            if figures := life.overall() if over else life.lately:
                nodes[node] = figures, life.symptoms
            for gpu in life.gpus:
                gpu_hours[attempt, gpu] = max(life.hours, gpu_hours.get((attempt, gpu), 0))
        in_order = dict(nodes[node] for node in sorted(nodes))
        return Usage(
            nodes=tuple(in_order),
            node_hours=sum(life.hours for life in self._lives.values()),
            gpu_hours=sum(gpu_hours.values()),
            hints=hints(self._launch, in_order, over=over),
        )


class _Life:
    """Of one node in one attempt. One that is lost counts until it was last heard from."""

    def __init__(self, node: int) -> None:
        self.node = node
        self._origin = 0.0  # in its events' steady time
        self._read_at = self._heard_at = 0.0  # in seconds since then
        self.gpus: set[str] = set()
        self.lately: NodeUsage | None = None
        self.symptoms = Symptoms()
        self._counter = self._cpu_seconds = 0.0
        self._peak_memory = 0
        self._peak_gpu: tuple[int, int] | None = None  # memory and its limit
        self._gpu_load_sum, self._gpu_readings = 0.0, 0

    @property
    def hours(self) -> float:
        return self._heard_at / 3600

    def begin(self, event: Event) -> None:
        """Starts counting, or goes on after a restart."""
        self._origin = steady_time(event) - self._heard_at

    def hear(self, event: Event) -> None:
        self._heard_at = max(self._heard_at, steady_time(event) - self._origin)

    def add(self, reading: Event, *, ranks_run: bool) -> None:
        gpus = reading.get("gpus", ())
        self.gpus.update(gpu["id"] for gpu in gpus)
        if "cpu_seconds" not in reading:  # only a count of GPUs, or a machine without /proc
            return
        counter, seconds = reading["cpu_seconds"], max(0.01, self._heard_at - self._read_at)
        spent = counter - self._counter if counter >= self._counter else counter  # the agent was restarted
        self._counter, self._read_at = counter, self._heard_at
        self._cpu_seconds += spent
        self._peak_memory = max(self._peak_memory, reading["memory"])
        loads = [gpu["load"] for gpu in gpus if gpu["load"] is not None]
        if loads:
            self._gpu_load_sum += sum(loads) / len(loads)
            self._gpu_readings += 1
        memories = [
            (gpu["memory"], gpu["limit"]) for gpu in gpus if gpu["limit"] and gpu["memory"] is not None
        ]
        fullest = max(memories, key=_share, default=None)
        self._peak_gpu = max(filter(None, (self._peak_gpu, fullest)), key=_share, default=None)
        if reading.get("last") and self.lately:  # it covers only a moment, in which the ranks were gone
            return
        self.symptoms.note(reading, spent / seconds, ranks_run=ranks_run)
        self.lately = NodeUsage(
            self.node,
            round(spent / seconds, 2),
            reading["cores"],
            reading["memory"],
            reading["memory_limit"],
            len(self.gpus),
            round(sum(loads) / len(loads), 2) if loads else None,
            *(fullest or (None, None)),
        )

    def overall(self) -> NodeUsage | None:
        gpu_memory, gpu_memory_limit = self._peak_gpu or (None, None)
        return self.lately and replace(
            self.lately,
            cpu=round(self._cpu_seconds / max(0.01, self._read_at), 2),
            memory=self._peak_memory,
            gpu_load=round(self._gpu_load_sum / self._gpu_readings, 2) if self._gpu_readings else None,
            gpu_memory=gpu_memory,
            gpu_memory_limit=gpu_memory_limit,
        )


def _share(memory: tuple[int, int]) -> float:
    return memory[0] / memory[1]
