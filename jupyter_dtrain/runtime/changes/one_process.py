"""Reduces the parts of training libraries that belong to a job's world, so that they work in one process.

Accelerate's shared state is left to `graph/reducers/huggingface.py`.
"""

from __future__ import annotations

import copy
from typing import Any

from ..graph.introspection import is_kind
from ..graph.reduction import Invoke, Reduction, itself, look_up, then
from ..graph.sender import Reducer, Sender

_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
# The attributes that every strategy has, in `Trainer` or in `Fabric`.
_OF_ANY_STRATEGY = (
    *("_accelerator", "_checkpoint_io", "_precision_plugin", "_precision"),
    *("_lightning_module", "_model", "_optimizers", "lr_scheduler_configs"),
)


def unwrap(attribute: str) -> Reducer:
    def reducer(sender: Sender, wrapper: Any) -> Reduction:
        return itself, (getattr(wrapper, attribute),)

    return reducer


def _reduce_strategy(sender: Sender, strategy: Any) -> Reduction:
    """Sends a strategy of one device in place of one that would join the job's group."""
    base = next(each for each in type(strategy).__mro__ if each.__name__ == "ParallelStrategy")
    single = Invoke(look_up, base.__module__.rpartition(".")[0], "SingleDeviceStrategy")
    kept = {name: vars(strategy)[name] for name in _OF_ANY_STRATEGY if name in vars(strategy)}
    return then(_call, (single, strategy.root_device), _fill_strategy, kept)


def _call(function: Any, *args: object) -> Any:
    return function(*args)


def _fill_strategy(strategy: Any, kept: dict[str, Any]) -> None:
    vars(strategy).update(kept)
    if "_optimizers" in kept:
        strategy.optimizers = kept["_optimizers"]  # the setter wraps them for this strategy


def _reduce_accelerator(sender: Sender, accelerator: Any) -> Reduction:
    base = next(each for each in type(accelerator).__mro__ if each.__name__ == "CUDAAccelerator")
    return _own_accelerator, (type(accelerator), base.__module__.rpartition(".")[0])


def _own_accelerator(cls: Any, package: str) -> Any:
    return cls() if cls.is_available() else look_up(package, "CPUAccelerator")()


def _reduce_results(sender: Sender, results: Any) -> Reduction:
    """Empties a loop's running metrics, since Lightning refuses to log one with another strategy."""
    return type(results), (results.training,)


def _reduce_fabric_loader(sender: Sender, loader: Any) -> Reduction:
    """Sends the loader with a sampler of all rows in place of one rank's."""
    sampler = vars(loader).get("sampler")
    if is_kind(type(sampler), {"torch.DistributedSampler"}) and id(sampler) not in sender.stand_ins:
        whole: Any = copy.copy(sampler)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = len(whole.dataset)
        sender.replace(sampler, whole)
    return NotImplemented


def _reduce_fabric_optimizer(sender: Sender, wrapper: Any) -> Reduction:
    """Wraps the optimiser again, since Fabric makes a new class for each wrapper."""
    cls = type(wrapper).__bases__[0]
    return _call, (cls, wrapper.optimizer, wrapper._strategy, wrapper._callbacks)


REDUCERS: dict[str, Reducer] = {
    "accelerate.BatchSamplerShard": unwrap("batch_sampler"),
    "accelerate.IterableDatasetShard": unwrap("dataset"),
    **{
        f"{package}.{name}": reducer
        for package in _LIGHTNING_PACKAGES
        for name, reducer in {
            "ParallelStrategy": _reduce_strategy,
            "CUDAAccelerator": _reduce_accelerator,
            "_ResultCollection": _reduce_results,
            "_FabricDataLoader": _reduce_fabric_loader,
            "_FabricOptimizer": _reduce_fabric_optimizer,
        }.items()
    },
}
