"""Finds the paths from variables to sharded values. Shards on two ranks are matched by them."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from ...graph.introspection import is_kind, own_attributes, per_class
from ...graph.value_paths import parts_of
from ...graph.walking import belongs_to_process, is_constant
from .layouts import ShardedValue
from .plain_modules import is_wrapper, unwrapped

Paths = dict[str, tuple[str, int]]  # by variable, the digest and the length of the shortest path from it


def find_paths(roots: Mapping[str, Any], values: Mapping[int, ShardedValue]) -> dict[ShardedValue, Paths]:
    """Returns the paths to each value. They are digests, since a dictionary's key may hold a secret."""
    steps = _steps_towards(roots, values)
    found: dict[ShardedValue, Paths] = {}
    for name, root in roots.items():
        pending, seen = deque([(id(root), name, 1)]), {id(root)}
        while pending:
            key, path, length = pending.popleft()
            if key in values:
                found.setdefault(values[key], {}).setdefault(name, (_digest(path), length))
            for step, part in steps.get(key, ()):
                if part not in seen:
                    seen.add(part)
                    pending.append((part, _digest(path + step), length + 1))
    return found


def _steps_towards(
    roots: Mapping[str, Any], values: Mapping[int, ShardedValue]
) -> dict[int, list[tuple[str, int]]]:
    """Returns, for the id of each object that leads to one of the values, its parts that do."""
    objects = {id(root): root for root in roots.values()}
    steps: dict[int, list[tuple[str, int]]] = {}
    holders: dict[int, list[int]] = {}
    pending = list(objects.values())
    while pending:
        holder = pending.pop()
        value = values.get(id(holder))
        for step, part in [(".grad", value.gradient)] if value else _parts(holder):
            if not is_constant(part):
                steps.setdefault(id(holder), []).append((step, id(part)))
                holders.setdefault(id(part), []).append(id(holder))
                if id(part) not in objects:
                    objects[id(part)] = part
                    pending.append(part)
    leading = layer = values.keys() & objects.keys()
    while layer := {holder for key in layer for holder in holders.get(key, ())} - leading:
        leading = leading | layer
    return {key: [step for step in steps.get(key, ()) if step[1] in leading] for key in leading}


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a value holds, by steps that mean the same on every rank. So it leaves out sets."""
    cls = type(value)
    if is_constant(value) or belongs_to_process(cls):
        return
    if issubclass(cls, dict):
        for number, (key, item) in enumerate(list(dict.items(value))):
            step = f"[{key!r}]" if _is_literal(key) else f"[{number} of {dict.__len__(value)}]"
            yield from ((step, item), (f"{step} key", key))
    for kind in (list, tuple, deque):
        items = list(kind.__iter__(value)) if issubclass(cls, kind) else []
        # With the length, since the items of lists that ranks filled differently don't correspond.
        yield from ((f"[{number} of {len(items)}]", item) for number, item in enumerate(items))
    if cls in (dict, list, tuple):
        return
    if _is_optimiser(cls) and "param_groups" in (own := own_attributes(value)):
        parameters = (each for group in own["param_groups"] for each in group["params"])
        yield from ((f".state[{number}]", own["state"].get(each)) for number, each in enumerate(parameters))
    if is_wrapper(value):
        yield ".module", unwrapped(value)
    else:
        yield from (pair for pair in parts_of(value) if pair[0].startswith(".") and pair[0] != ".keys()")


@per_class
def _is_optimiser(cls: type) -> bool:
    return is_kind(cls, {"torch.Optimizer"})


def _is_literal(key: object) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else is_constant(key)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=12).hexdigest()
