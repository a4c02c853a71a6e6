"""Summarises a job's CPU, memory and GPU usage in a few lines, however many nodes it has."""

from __future__ import annotations

from collections.abc import Sequence

from ...snapshot import NodeUsage, Usage
from .phrases import format_number

FEW_NODES = 4  # more nodes than this are summarised in one line
_MOST_ROWS = 16
_LEAST_HOURS = 0.01


def summary(usage: Usage) -> str:
    nodes = usage.nodes
    if len(nodes) < 2:
        return " · ".join(f"{name} {reading}" for node in nodes for name, reading in _readings(node).items())
    shares = {
        "CPU": [_share(node.cpu, node.cores) for node in nodes],
        "Memory": [_share(node.memory, node.memory_limit) for node in nodes],
        "GPU": [node.gpu_load for node in nodes],
        "GPU memory": [_share(node.gpu_memory, node.gpu_memory_limit) for node in nodes],
    }
    known = {name: [share for share in each if share is not None] for name, each in shares.items()}
    spreads = " · ".join(f"{name} {_spread(each)}" for name, each in known.items() if each)
    return f"{len(nodes):,} nodes: {spreads}"


def table(usage: Usage) -> list[list[str]]:
    """Returns a heading and a row for each node. With too many nodes, keeps the idlest and the fullest."""
    idlest = sorted(usage.nodes, key=lambda node: (node.gpu_load is None, node.gpu_load, node.cpu))
    fullest = sorted(usage.nodes, key=_fullness, reverse=True)
    alternating = dict.fromkeys(node for pair in zip(idlest, fullest, strict=True) for node in pair)
    readings = {node.node: _readings(node) for node in list(alternating)[:_MOST_ROWS]}
    names = list(dict.fromkeys(name for each in readings.values() for name in each))
    rows = ([str(node), *(readings[node].get(name, "") for name in names)] for node in sorted(readings))
    return [["Node", *names], *rows]


def left_out(usage: Usage) -> str:
    return f"The idlest and the fullest of {len(usage.nodes):,} nodes." * (len(usage.nodes) > _MOST_ROWS)


def hours(usage: Usage) -> list[str]:
    spent = {"node-hours": usage.node_hours, "GPU-hours": usage.gpu_hours}
    return [f"{_hours(amount)} {unit}" for unit, amount in spent.items() if amount]


def _hours(amount: float) -> str:
    return f"under {_LEAST_HOURS}" if amount < _LEAST_HOURS else format_number(round(amount, 2))


def _readings(node: NodeUsage) -> dict[str, str]:
    readings = {
        "CPU": f"{node.cpu:.1f} of {node.cores:g}",
        "Memory": _used(node.memory, node.memory_limit),
    }
    if node.gpu_load is not None:
        readings["GPU"] = f"{node.gpus} × " * (node.gpus > 1) + f"{node.gpu_load:.0%}"
    if node.gpu_memory is not None:
        readings["GPU memory"] = _used(node.gpu_memory, node.gpu_memory_limit)
    return readings


def _used(used: int, limit: int | None) -> str:
    if not limit:
        return _size(used)
    unit = _size(limit)[-4:]
    return f"{_size(used).removesuffix(unit)} of {_size(limit)}"


def _size(count: int) -> str:
    return f"{round(count / 2**30, 1):g} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _share(used: float | None, limit: float | None) -> float | None:
    return used / limit if used is not None and limit else None


def _fullness(node: NodeUsage) -> float:
    return max(
        _share(node.memory, node.memory_limit) or 0, _share(node.gpu_memory, node.gpu_memory_limit) or 0
    )


def _spread(shares: Sequence[float]) -> str:
    low, high = round(100 * min(shares)), round(100 * max(shares))
    return f"{low}–{high}%" if low < high else f"{high}%"
