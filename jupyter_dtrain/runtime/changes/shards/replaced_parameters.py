"""Keeps rank 0's baseline from holding a whole model on the GPU, once the code has sharded that model."""

from __future__ import annotations

import functools
from typing import Any

from ...graph.introspection import own_attributes
from ...system.import_hooks import when_imported
from ..baseline import Baseline
from ..in_place.tensors import TensorMemory

# Each of these moves a module's parameters to the GPU, or finds them there, and then replaces them.
_SHARDING_CALLS = {
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": ("FSDPParamGroup", "__init__"),
    "torch.distributed.fsdp._flat_param": ("FlatParamHandle", "__init__"),
    "torch.distributed.tensor.parallel.style": ("", "distribute_module"),
}


def release_when_sharded(baseline: Baseline) -> None:
    for name, (cls, function) in _SHARDING_CALLS.items():
        when_imported(name, functools.partial(_watch, baseline, cls, function))


def _watch(baseline: Baseline, cls: str, name: str, module: object) -> None:
    owner = getattr(module, cls, module)
    if not (original := vars(owner).get(name)):
        return

    @functools.wraps(original)
    def shard(*args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        _release(baseline)
        return result

    setattr(owner, name, shard)


def _release(baseline: Baseline) -> None:
    """Gives each moved parameter that no module holds any more the memory that it arrived in."""
    moved = [each for each in baseline.memories.values() if type(each) is TensorMemory and each.has_moved()]
    before: set[int] = set()
    now: set[int] = set()
    for value in list(baseline.objects.values()) if moved else ():
        table = own_attributes(value).get("_parameters")
        if id(table) in baseline.tokens and isinstance(table, dict):
            before.update(map(id, baseline.members_of(baseline.tokens[id(table)]).values()))
            now.update(map(id, table.values()))
    for memory in moved:
        if id(memory.value) in before and id(memory.value) not in now:
            memory.set_layout(None)
