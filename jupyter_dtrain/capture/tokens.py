"""Lists the kernel's objects that travel, under the tokens by which the job will refer to them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..runtime.changes.in_place.tensors import memory_of
from ..runtime.changes.shipped import Shipped
from ..runtime.graph.archive import ArchiveLayout
from ..runtime.graph.reduction import Invoke
from ..runtime.graph.walking import CONTAINERS, walk
from .collector import Collector


def list_originals(
    collector: Collector, names: Iterable[str], layout: ArchiveLayout
) -> tuple[dict[int, Any], Shipped]:
    """Returns the sent objects by token (their pickle memo index, the same on loading), and their layout."""
    sender = collector.sender
    memo = collector.values.pickler.memo.copy()
    pickled = {id(sender.originals.get(key, value)): token for key, (token, value) in memo.items()}
    roots = [
        each for name in names for each in (collector.values.entries[name].value, collector.value_of(name))
    ]
    roots += [definition for _, definition in sender.tokens.values()]
    roots += [sender.originals[id(call)] for call in sender.shared.values()]

    def travels_inside(value: object) -> bool:
        return (id(value) in pickled or type(value) in CONTAINERS) and id(value) not in sender.fixed

    walked = walk(roots, enters=travels_inside)
    held = {key: each for key, each in walked.items() if not issubclass(type(each), Invoke)}
    objects = dict(sorted((pickled[key], value) for key, value in held.items() if key in pickled))
    fixed = sorted(pickled[key] for key in sender.fixed & held.keys() & pickled.keys())
    shipped = Shipped(list(objects), fixed, [], [], [])
    by_address = {(extent.address, extent.size): extent for extent in sender.extents.values()}
    for token, value in objects.items():
        if type(value) in CONTAINERS or not (memory := memory_of(value)):
            continue
        extent, offset = memory.extent(), 0
        whole = by_address.get((extent.address, extent.size)) if extent.address else None
        if hasattr(value, "untyped_storage") and not whole:
            whole = sender.extents.get(("storage", memory.view.untyped_storage()._cdata))
            offset = memory.view.storage_offset() * memory.view.element_size()
        place = whole and layout.place_of(whole)
        if not place:
            shipped.compacted.append(token)
        elif not extent.compact:
            shipped.stored.append((token, place[0], place[1] + offset, extent.size))
        if memory.device != "cpu":
            shipped.accelerated.append(token)
    return objects, shipped
