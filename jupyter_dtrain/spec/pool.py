"""Defines a pool, which is a group of identical nodes with one role, and its text form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import Refused
from . import values
from .accelerator import COMMON, Accelerator
from .accelerator import accelerator as parse_accelerator
from .flags import Settings, flag
from .values import Range

ROLES = ("primary", "worker", "parameter-server", "reduction-server", "evaluator")
MOST_NODES = 4096

_parse_role = values.one_of(
    ROLES, aliases={"chief": "primary", "master": "primary", "workers": "worker", "ps": "parameter-server"}
)


@dataclass(frozen=True, init=False, repr=False)
class Shape(Settings):
    """Describes one node: its machine, its resources and its image."""

    procs: int | None = flag(
        "N",
        "Processes on each node. Default: one a GPU, else 1.",
        parse=values.whole_number(1, 1024),
        group="shape",
    )
    machine: str | None = flag("TYPE", "The backend's name for a type of machine.", group="shape")
    accelerator: Accelerator | None = flag(
        "TYPE[:COUNT]",
        "On each node, such as A100:2, or none. gpu:2 is any GPU. A100 has 40 GB; A100-80GB is the other.",
        parse=parse_accelerator,
        choices=COMMON,
        group="shape",
    )
    cpus: Range | None = flag(
        "N[:LIMIT]", "Cores on each node.", parse=values.request_and_limit(values.cores), group="shape"
    )
    memory: Range | None = flag(
        "SIZE[:LIMIT]",
        "Memory on each node, such as 16G.",
        parse=values.request_and_limit(values.capacity),
        group="shape",
    )
    disk: int | None = flag("SIZE", "Disk on each node.", parse=values.capacity, group="shape")
    spot: bool = flag("", "Use cheaper machines that can be taken away.", False, group="shape")
    image: str | None = flag("URI", "The container image that the job runs in.", group="environment")


@dataclass(frozen=True, init=False, repr=False)
class Pool(Shape):
    """Describes identical nodes with one role, such as `Pool("worker", replicas=4, accelerator="A100:2")`."""

    role: str = flag("ROLE", "What its nodes do.", "worker", parse=_parse_role, choices=ROLES)
    replicas: int = flag("N", "How many nodes.", 1, parse=values.whole_number(0, MOST_NODES))
    topology: str | None = flag("TOPOLOGY", "Of a TPU slice, such as 2x4.")

    def __init__(self, role: str = "worker", replicas: int | None = None, **shape: Any) -> None:
        nodes = shape.pop("nodes", None)
        super().__init__(role=role, replicas=nodes if replicas is None else replicas, **shape)
        if self.role == "primary" and self.replicas != 1:
            raise Refused("a job has exactly one primary. Give the other nodes the role worker.")

    def __str__(self) -> str:
        keys = ",".join(f"{key}={value}" for key, value in self.given().items() if key != "role")
        return f"{self.role}:{keys}" if keys else self.role


def pool(value: Any) -> Pool:
    """Parses a `Pool`, a TOML table, or "ROLE:key=value,…". Raises `ValueError`."""
    if isinstance(value, Pool):
        return value
    try:
        return Pool(**(value if isinstance(value, Mapping) else parse_keys(str(value))))
    except Refused as error:
        raise ValueError(str(error)) from None


def parse_keys(value: str) -> dict[str, Any]:
    """Splits "ROLE:key=value,…" into a mapping that includes the role. Values are not parsed."""
    role, _, keys = value.partition(":")
    pairs = (key.partition("=") for key in keys.split(",") if key.strip())
    return {"role": role, **{key.strip(): text.strip() if equals else True for key, equals, text in pairs}}


def format_keys(keys: Mapping[str, Any]) -> str:
    """Joins a mapping into "ROLE:key=value,…", which is the reverse of `parse_keys`."""
    rest = ",".join(
        key if value is True else f"{key}={'false' if value is False else value}"
        for key, value in keys.items()
        if key != "role"
    )
    return f"{keys['role']}:{rest}" if rest else str(keys["role"])
