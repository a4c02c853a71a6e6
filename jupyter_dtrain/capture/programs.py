"""Defines the kinds of program that can be submitted, and the options that decide what travels with one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..spec.grid import Axis


@dataclass(frozen=True)
class Cell:
    source: str  # without the magic's line
    first_line: int = 1  # the source's line number in the cell, as the user sees it
    number: int | None = None  # the execution count


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any] = ()


@dataclass(frozen=True)
class Script:
    path: str | os.PathLike[str]


@dataclass(frozen=True)
class Module:
    name: str


@dataclass(frozen=True)
class Notebook:
    path: str | os.PathLike[str]
    parameters: Mapping[str, Any] = field(default_factory=dict)


Program = Cell | Call | Script | Module | Notebook


@dataclass(frozen=True)
class Options:
    pull: Sequence[str] = ()
    args: Sequence[str] = ()
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    capture: Sequence[str] = ()
    include: Sequence[str | os.PathLike[str]] = ()
    exclude: Sequence[str] = ()
    max_size: int = 2 * 2**30
    external_paths: Sequence[str | os.PathLike[str]] = ()  # paths that --data or --mount gives the nodes
    sweep: Sequence[Axis] = ()
    given_variables: Sequence[str] = ()  # environment variables that flags already give the job
    commands: Sequence[str] = ()  # setup commands and requirements, which may read environment variables
