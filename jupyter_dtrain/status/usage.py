"""Sums the nodes' readings into a job's usage, with hints about idle GPUs and memory near its limit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..runtime.protocol.events import Event, steady_time
from ..runtime.protocol.launch import Launch
from ..snapshot import NodeUsage, Usage
from ..wording import numbered

_IDLE_LOAD = 0.1
_IDLE_READINGS = 30  # readings in a row while ranks run: five minutes, which outlasts most start-ups
_EMPTY_GPU = 0.03  # the share of memory below which a GPU is empty; the driver keeps a little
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
class _Bottlenecks:
    """Tracks whether one node is short of memory, or leaves its GPUs idle."""

    idle_hint: str = ""
    short_of_memory: bool = False
    was_short_of_memory: bool = False
    _idle_for: dict[str, int] = field(default_factory=dict)  # idle readings in a row, by GPU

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


def _hints(launch: Launch, nodes: Mapping[NodeUsage, _Bottlenecks], *, finished: bool) -> tuple[str, ...]:
    """Returns the hints that apply, each of which names all the nodes that it applies to."""
    found: dict[str, list[int]] = {}
    held = sum(node.memory for node in nodes)
    for node, bottlenecks in nodes.items():
        short = bottlenecks.was_short_of_memory if finished else bottlenecks.short_of_memory
        full_gpu = node.gpu_memory_limit and (node.gpu_memory or 0) >= _FULL_GPU * node.gpu_memory_limit
        applies = {
            # On a shared machine, other processes may be what fills the memory.
            _MEMORY: short and 2 * held >= node.memory_limit,
            _GPU_MEMORY: full_gpu and launch.framework != "tensorflow",  # TensorFlow reserves all memory
            bottlenecks.idle_hint: bottlenecks.idle_hint,
        }
        for hint in filter(applies.get, applies):
            found.setdefault(hint, []).append(node.node)
    return tuple(
        hint.format(numbered("node", each), "came" if finished else "is") for hint, each in found.items()
    )


class UsageMeter:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._runs: dict[tuple[int, int], _NodeRun] = {}  # by attempt and node
        self._started: set[int] = set()  # the attempts whose ranks have started
        self._shown = Usage()
        self._updated: set[int] = set()  # nodes with a reading that is newer than `_shown`
        self._due = False

    def add(self, event: Event) -> None:
        key, kind = (event["attempt"], event["node"]), event["kind"]
        if kind == "node" and event["state"] == "up":
            self._runs.setdefault(key, _NodeRun(event["node"])).begin(event)
        if not (run := self._runs.get(key)):
            return
        run.advance(event)
        if kind == "rank":
            self._started.add(event["attempt"])
        elif kind == "usage":
            run.add(event, ranks_run=event["attempt"] in self._started)
            # Update once for each round of readings, however many nodes there are, and even if one is silent.
            self._due |= run.node in self._updated
            self._updated.add(run.node)
            self._due |= len(self._updated) == len(self._launch.nodes)

    def usage(self, *, finished: bool) -> Usage:
        if finished:
            return self._sum_up(finished=True)
        if self._due:
            self._shown, self._updated, self._due = self._sum_up(finished=False), set(), False
        return self._shown

    def _sum_up(self, *, finished: bool) -> Usage:
        nodes: dict[int, tuple[NodeUsage, _Bottlenecks]] = {}
        gpu_hours: dict[tuple[int, str], float] = {}  # nodes on one machine may share a GPU
        for (attempt, node), run in sorted(self._runs.items()):
            if usage := run.overall() if finished else run.latest:
                nodes[node] = usage, run.bottlenecks
            for gpu in run.gpus:
                gpu_hours[attempt, gpu] = max(run.hours, gpu_hours.get((attempt, gpu), 0))
        in_order = dict(nodes[node] for node in sorted(nodes))
        return Usage(
            nodes=tuple(in_order),
            node_hours=sum(run.hours for run in self._runs.values()),
            gpu_hours=sum(gpu_hours.values()),
            hints=_hints(self._launch, in_order, finished=finished),
        )


class _NodeRun:
    """Sums the readings of one node in one attempt. A lost node counts until its last event."""

    def __init__(self, node: int) -> None:
        self.node = node
        self._origin = 0.0  # when the node came up, in its events' steady time
        self._read_at = self._last_event_at = 0.0  # in seconds since `_origin`
        self.gpus: set[str] = set()
        self.latest: NodeUsage | None = None
        self.bottlenecks = _Bottlenecks()
        self._counter = self._cpu_seconds = 0.0
        self._peak_memory = 0
        self._peak_gpu: tuple[int, int] | None = None  # memory and its limit
        self._gpu_load_sum, self._gpu_readings = 0.0, 0

    @property
    def hours(self) -> float:
        return self._last_event_at / 3600

    def begin(self, event: Event) -> None:
        """Starts counting, or continues after a restart."""
        self._origin = steady_time(event) - self._last_event_at

    def advance(self, event: Event) -> None:
        self._last_event_at = max(self._last_event_at, steady_time(event) - self._origin)

    def add(self, reading: Event, *, ranks_run: bool) -> None:
        gpus = reading.get("gpus", ())
        self.gpus.update(gpu["id"] for gpu in gpus)
        if "cpu_seconds" not in reading:  # only a count of GPUs, or a machine without /proc
            return
        counter, seconds = reading["cpu_seconds"], max(0.01, self._last_event_at - self._read_at)
        spent = counter - self._counter if counter >= self._counter else counter  # reset by an agent restart
        self._counter, self._read_at = counter, self._last_event_at
        self._cpu_seconds += spent
        self._peak_memory = max(self._peak_memory, reading["memory"])
        if loads := [gpu["load"] for gpu in gpus if gpu["load"] is not None]:
            self._gpu_load_sum += sum(loads) / len(loads)
            self._gpu_readings += 1
        memories = [
            (gpu["memory"], gpu["limit"]) for gpu in gpus if gpu["limit"] and gpu["memory"] is not None
        ]
        fullest = max(memories, key=_fullness, default=None)
        self._peak_gpu = max(filter(None, (self._peak_gpu, fullest)), key=_fullness, default=None)
        if reading.get("last") and self.latest:  # the last reading is brief, and taken after the ranks exit
            return
        self.bottlenecks.note(reading, spent / seconds, ranks_run=ranks_run)
        self.latest = NodeUsage(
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
        return self.latest and replace(
            self.latest,
            cpu=round(self._cpu_seconds / max(0.01, self._read_at), 2),
            memory=self._peak_memory,
            gpu_load=round(self._gpu_load_sum / self._gpu_readings, 2) if self._gpu_readings else None,
            gpu_memory=gpu_memory,
            gpu_memory_limit=gpu_memory_limit,
        )


def _fullness(memory: tuple[int, int]) -> float:
    return memory[0] / memory[1]
