"""Finds values made for the kernel's one process, which would make a job of many ranks wrong."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...runtime.graph import gymnasium_envs
from ...runtime.graph.introspection import is_kind, kinds_of
from ...runtime.graph.value_paths import path_of
from ..code.ast_helpers import dotted_name
from ..code.history import History
from ..findings import Findings

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
# The objects of training libraries, and what they wrap. `libraries/earlier_cells.py` reports them.
CHOOSES_DEVICE = {
    *("transformers.Trainer", "transformers.TrainingArguments"),
    *("accelerate.Accelerator", "accelerate.PartialState"),
    *(f"{package}.{name}" for package in _LIGHTNING for name in ("Trainer", "Fabric")),
}
PREPARED = {
    *("accelerate.AcceleratedOptimizer", "accelerate.AcceleratedScheduler"),
    *("accelerate.DataLoaderShard", "accelerate.DataLoaderDispatcher"),
    *(f"{package}._Fabric{name}" for package in _LIGHTNING for name in ("Module", "Optimizer", "DataLoader")),
}
_BOUND_TO_PROCESS = {"torch.DistributedSampler", "torch.DistributedDataParallel"}
_NEEDS_STRATEGY = {"keras.Model", "tf_keras.Model", "keras.BaseOptimizer", "tensorflow.Variable"}
_DASK_CLIENT = "distributed.Client"
_PER_PROCESS_KINDS = {*_BOUND_TO_PROCESS, *_NEEDS_STRATEGY, _DASK_CLIENT}
WATCHED_KINDS = {*_PER_PROCESS_KINDS, *CHOOSES_DEVICE, *PREPARED, *gymnasium_envs.KINDS}

_ASKS_FOR_RANK = re.compile(
    r"jupyter_dtrain\.(rank|local_rank|world_size|is_primary)|torch\.distributed\.get_(rank|world_size)"
    r"|jax\.process_(index|count)|(LOCAL_)?RANK|WORLD_SIZE"
    r"|Get_(rank|size)|horovod\.[\w.]+\.(local_|cross_)?(rank|size)"
)
_READS_ENVIRONMENT = re.compile(r"(os\.)?(environ|getenv)")
_ASKS_FOR_DEVICE = re.compile(r"jupyter_dtrain\.device|torch\..*(is_available|device_count)")
_HIGH_LEVEL_LIBRARIES = (
    r"(accelerate|deepspeed|\w*lightning|ignite|composer|horovod)\b|(\w*transformers|trl)\..*Trainer"
)
_FORMS_GROUP = re.compile(
    rf"{_HIGH_LEVEL_LIBRARIES}|torch\.distributed\..*init_(process_group|device_mesh|rpc)"
)
_SHARDS = re.compile(
    rf"{_HIGH_LEVEL_LIBRARIES}|.*(Distributed\w*Sampler|split_(dataset_)?by_node|shard|[rR]ank$|RANK$)"
)


@dataclass(frozen=True)
class PerProcessValue:
    """Describes a value made for the kernel's process, and the kinds of job that it would make wrong."""

    path: str
    what: str
    origin: str  # what the user should move into the cell, such as "the line that makes it"
    for_many: bool = False  # wrong in a job of several ranks
    unless_distributed: bool = False  # right after all, if the job is distributed
    for_gpus: bool = False  # wrong on nodes with GPUs
    for_any: bool = False  # wrong in every job
    framework: str | None = None
    unless_framework: str | None = None  # wrong under any other framework
    certain: bool = True
    details: str = ""  # further lines of the message


def per_process_objects(
    watched: Iterable[tuple[Any, str]], values: Mapping[str, Any], history: History
) -> Iterator[PerProcessValue]:
    """Yields the outermost per-process object in each variable, such as a model but not its variables."""
    holders = set()
    for value, holder in watched:
        if holder in values and holder not in holders and is_kind(type(value), _PER_PROCESS_KINDS):
            holders.add(holder)
            path, kinds = path_of(holder.strip("<>"), values[holder], value), kinds_of(type(value))
            kind = next(kind for kind in kinds if kind in _PER_PROCESS_KINDS)
            name, origin = type(value).__name__, _origin(holder, history)
            if kind == _DASK_CLIENT:
                what = "a Dask client, which is reconnected only under --framework dask"
                yield PerProcessValue(path, what, origin, unless_framework="dask")
            elif kind in _NEEDS_STRATEGY:
                what = f"a {name} made outside the strategy's scope, so its variables would not be shared"
                yield PerProcessValue(path, what, origin, for_many=True, framework="tensorflow")
            else:
                what = f"a {name} that was set up for the kernel's one process"
                yield PerProcessValue(path, what, origin, for_many=True)


def lost_episodes(
    watched: Iterable[tuple[Any, str]], values: Mapping[str, Any], words: Container[str]
) -> Iterator[PerProcessValue]:
    """Yields the environments that the code steps without a reset, though their episodes can't travel."""
    for env, holder in watched if "step" in words and "reset" not in words else ():
        if gymnasium_envs.is_environment(env) and holder in values and gymnasium_envs.loses_episode(env):
            what = "in the middle of an episode, which its simulator can't take to another process"
            yield PerProcessValue(
                path_of(holder.strip("<>"), values[holder], env), what, "its reset()", for_any=True
            )


def per_process_variables(
    values: Mapping[str, Any], history: History, namespace: Mapping[str, Any]
) -> Iterator[PerProcessValue]:
    for name, value in values.items():
        sources, origin = _sources_of(name, history, namespace, set()), _origin(name, history)
        asked = next(filter(_ASKS_FOR_RANK.fullmatch, sorted(sources)), None)
        if asked:
            what = f"worked out from the kernel's {asked.removeprefix('jupyter_')}, as for rank 0 of 1"
            yield PerProcessValue(name, what, origin, for_many=True)
        may_name_device = type(value) is str and "dev" in name.lower()
        is_device = may_name_device or kinds_of(type(value))[0] == "torch.device"
        device = str(value) if is_device else ""
        if device == "cpu":
            what = "the kernel's CPU, so the GPUs would stay idle"
            detected = any(map(_ASKS_FOR_DEVICE.fullmatch, sources))
            yield PerProcessValue(name, what, origin, for_gpus=True, certain=detected)
        elif device.startswith("cuda"):
            what = f"{device}, which may be the same GPU for every rank"
            yield PerProcessValue(name, what, origin, for_many=True, unless_distributed=True, certain=False)


def evaluate(
    per_process_values: Iterable[PerProcessValue],
    world_size: int,
    framework: str | None,
    gpus: bool,
    distributed: bool,
) -> Findings:
    findings = Findings()
    for value in per_process_values:
        applies = (value.for_many and world_size > 1) or (value.for_gpus and gpus)
        applies = applies or value.for_any or value.unless_framework not in (None, framework)
        if (
            applies
            and value.framework in (None, framework)
            and not (distributed and value.unless_distributed)
        ):
            scope = ", inside `with strategy.scope():`" if value.framework else ""
            message = (
                f"`{value.path}` is {value.what}. Move {value.origin} into this cell{scope}.{value.details}"
            )
            (findings.problems if value.certain else findings.warnings).append(message)
    return findings


def distribution_warnings(words: Iterable[str], world_size: int, rank_sign: str) -> Iterator[str]:
    """Yields warnings if torch ranks may all do the same work. `words` are the code's names and strings."""
    words = list(words)
    if not any(map(_FORMS_GROUP.match, words)):
        yield (
            f"The code shows no sign of a process group, so the {world_size} ranks may each train alone. "
            "Call torch.distributed.init_process_group() and wrap the model in DistributedDataParallel."
            + (f" The job is not distributed for you, since its code {rank_sign}." if rank_sign else "")
        )
    if not any(map(_SHARDS.match, words)):
        yield (
            f"The code shows no sign of sharding, so the {world_size} ranks may all see the same data. "
            "Give the DataLoader a DistributedSampler, or slice the data by dtrain.rank()."
        )


def _sources_of(name: str, history: History, namespace: Mapping[str, Any], seen: set[str]) -> set[str]:
    """Returns the library calls and environment variables that the name's value was computed from."""
    if name in seen or name not in history.assignments or len(seen) > 50:
        return set()
    seen.add(name)
    found: set[str | None] = set()
    pending = [history.assignments[name].node]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            found.add(history.resolve(dotted_name(node.func) or "", namespace))
        if isinstance(node, ast.Attribute) and node.attr in ("Get_rank", "Get_size"):  # from mpi4py
            found.add(node.attr)
        if isinstance(node, ast.Call | ast.Subscript) and _READS_ENVIRONMENT.match(ast.unparse(node)):
            found.update(str(part.value) for part in ast.walk(node) if isinstance(part, ast.Constant))
        elif isinstance(node, ast.Name):
            found |= _sources_of(node.id, history, namespace, seen)
        elif not isinstance(node, ast.Lambda):  # a lambda's body runs later, in the job
            pending += ast.iter_child_nodes(node)
    return {each for each in found if each}


def _origin(name: str, history: History) -> str:
    statement = history.assignments.get(name)
    where = f" (cell {statement.cell}, line {statement.node.lineno})" if statement and statement.cell else ""
    return f"the line that makes it{where}"
