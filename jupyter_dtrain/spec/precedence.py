"""Merges stronger settings over weaker ones, including where two different flags set the same thing."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..errors import Refused
from .files import read_text
from .flags import flags_of
from .job import JobSpec
from .pool import Pool, Shape

Values = dict[str, Any]  # parsed values, by field name
NamesIn = Callable[[str], Iterable[str]]  # returns the names of the variables that an env file sets

TAKES_BASE = re.compile(r"(?im)^\s*ARG\s+(?-i:BASE)\s*$")  # a Dockerfile with this line builds on --image
_ADDITIVE = frozenset(each.field for each in flags_of(JobSpec).values() if each.adds)
_SHAPE = frozenset(each.field for each in flags_of(Shape).values())
_TRAINING_ROLES = ("primary", "worker")  # --nodes and the shape flags apply only to these roles
_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(\[[^\]]*\])?\s*([<>=!~@].*)?")


def merge(strongest_first: Sequence[Mapping[str, Any]], names_in: NamesIn, problems: list[str]) -> Values:
    """Returns the merged values. Conflicts that precedence can't resolve are added to `problems`."""
    merged: Values = {}
    for layer in reversed(strongest_first):
        problems += _includes_excluded(merged.get("exclude", ()), layer.get("include", ()))
        merged = _without_overridden(merged, layer, names_in)
        for key, value in layer.items():
            if key in _ADDITIVE and key in merged:
                value = {**merged[key], **value} if isinstance(value, Mapping) else (*merged[key], *value)
            merged[key] = value
    problems += _uncovered_accelerators(strongest_first)
    return merged


def _without_overridden(weaker: Values, stronger: Mapping[str, Any], names_in: NamesIn) -> Values:
    """Returns the weaker values, without those that the stronger ones set through a different flag."""
    kept = dict(weaker)
    if stronger.keys() & {"wait", "detach"}:
        kept = _without(kept, ("wait", "detach"))
    if "image" in stronger and "dockerfile" in kept and _has_own_base(kept["dockerfile"]):
        del kept["dockerfile"]
    if "pools" in kept:
        kept["pools"] = tuple(_overridden_pool(pool, stronger) for pool in kept["pools"])
    for key, other in (("data", "mount"), ("mount", "data")):
        if key in kept:
            kept[key] = _without(kept[key], stronger.get(other, ()))
    if kept.keys() & {"env", "secret"}:
        from_files = [name for path in stronger.get("env_file", ()) for name in names_in(path)]
        assigned = {*from_files, *stronger.get("env", ())}
        if "env" in kept:
            kept["env"] = _without(kept["env"], from_files)
        if "secret" in kept:  # a reassigned variable stays secret, but loses its secret-store reference
            kept["secret"] = {name: "" if name in assigned else ref for name, ref in kept["secret"].items()}
    if "pip" in kept:
        lines = (_overridden_requirement(line, stronger.get("pip", ())) for line in kept["pip"])
        kept["pip"] = tuple(filter(None, lines))
    return kept


def _without(values: Mapping[str, Any], keys: Iterable[str]) -> Values:
    dropped = set(keys)
    return {key: value for key, value in values.items() if key not in dropped}


def _has_own_base(dockerfile: str) -> bool:
    """Returns whether the Dockerfile names its own base image, and so would ignore --image."""
    try:
        return not TAKES_BASE.search(read_text(Path(dockerfile)))
    except Refused:  # the backend reports an unreadable file
        return False


def _overridden_pool(pool: Pool, stronger: Mapping[str, Any]) -> Pool:
    if pool.role in _TRAINING_ROLES:
        keys = _without(pool.given(), _SHAPE & stronger.keys())
    else:
        keys = _without(pool.given(), {"image"} & stronger.keys() if pool.role != "reduction-server" else ())
    if pool.role == "worker" and "nodes" in stronger:
        keys["replicas"] = stronger["nodes"] - 1
    if keys.get("replicas") == 0 and "nodes" not in stronger:
        # A pool that weaker settings removed comes back if stronger settings describe it.
        keys["replicas"] = int(any(other.role == pool.role for other in stronger.get("pools", ())))
    return Pool(**keys)


def _overridden_requirement(line: str, stronger: Iterable[str]) -> str:
    """Returns what remains of a weaker --pip line once the stronger lines apply.

    If either line pins the package's version, only the weaker line's extras remain. Two ranges both apply.
    """
    from packaging.utils import canonicalize_name

    if not (own := _REQUIREMENT.fullmatch(line)) or not own[3]:
        return line
    for other in filter(None, map(_REQUIREMENT.fullmatch, stronger)):
        versions = (own[3], other[3] or "")
        same_package = canonicalize_name(other[1]) == canonicalize_name(own[1])
        if same_package and other[3] and any(v.startswith(("==", "@")) for v in versions):
            return own[1] + own[2] if own[2] else ""
    return line


def _includes_excluded(weaker_patterns: Sequence[str], includes: Iterable[str]) -> Iterator[str]:
    """Yields a problem for each --include that a weaker --exclude matches.

    Dropping the pattern instead could ship far more than was meant.
    """
    for include in includes:
        path = Path(os.path.relpath(include))
        names = [*path.parts, str(path), *map(str, path.parents[:-1])]
        for pattern in weaker_patterns:
            if any(fnmatch(name, os.path.normpath(pattern).removeprefix("**/")) for name in names):
                yield (
                    f"--include {path} would ship nothing, since a profile, spec or default excludes "
                    f"{pattern}. Narrow that pattern, or use --data {path}."
                )


def _uncovered_accelerators(strongest_first: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yields a problem for each non-training pool whose inherited accelerator differs from --accelerator."""
    strength = next((index for index, layer in enumerate(strongest_first) if "accelerator" in layer), None)
    if strength is None:
        return
    asked, found = strongest_first[strength]["accelerator"], dict[str, Values]()
    for index, layer in reversed(list(enumerate(strongest_first))):
        for pool in layer.get("pools", ()):
            keys = found.setdefault(pool.role, {})
            keys |= pool.given()
            if index <= strength and "accelerator" in pool.given():
                del keys["accelerator"]
    for role, keys in found.items():
        own = keys.get("accelerator")
        if role not in _TRAINING_ROLES and keys.get("replicas", 1) and own and own.count and own != asked:
            yield (
                f"--accelerator {asked} covers the primary and the workers, but a profile, spec or default "
                f"gives the {role} pool {own}. Say what that gets, as in --pool {role}:accelerator={asked}, "
                f"or remove it with --pool {role}:replicas=0."
            )
