"""What the clouds' plans share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...spec import JobSpec, Pool


def fill_each(
    spec: JobSpec, pools: Sequence[Pool], fill_in: Callable[[Pool], Pool], platform: str
) -> tuple[list[Pool], list[str]]:
    """The pools that could be filled in, and why the others could not."""
    filled, problems = [], []
    for pool in pools:
        try:
            filled.append(fill_in(pool))
        except ValueError as error:
            is_named = any(each.role == pool.role for each in spec.pools)
            problems.append(f"{f'--pool {pool.role}' if is_named else f'On {platform}'}: {error}")
    return filled, problems


def write_interval(poll: float) -> str:
    """For a node's --every: often enough that each poll finds what is new."""
    return f"{poll * 0.4:g}"


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
