"""Gives Lightning's `Trainer` and `Fabric` the job's shape, in place of the arguments that were left out."""

from __future__ import annotations

import functools
import sys
import weakref
from importlib import import_module
from typing import Any

from ...changes import library_settings
from .. import rank_use
from ..wrapping import around
from . import best_checkpoints, random_state, unused_parameters
from .arguments import LIGHTNING, Strategy, check, check_world, device_count, is_for_one_process, problems
from .shape import JobShape, is_one_of_several_ranks, is_rehearsal, shape_of_this_job
from .streams import SharedStream

_OF_SHAPE = ("accelerator", "devices", "num_nodes", "strategy")
_ALLOWS_UNUSED = "ddp_find_unused_parameters_true"
_EVALUATION_STEPS = ("validation_step", "test_step")
_EVALUATION_ENDS = ("on_validation_epoch_end", "on_test_epoch_end")

_with_default_strategy: weakref.WeakSet[Any] = weakref.WeakSet()  # trainers and fabrics
# The trainers that name no strategy and at most one device, and so were written for one process.
_written_for_one: weakref.WeakSet[Any] = weakref.WeakSet()


def adapt(library: Any) -> None:
    if not is_one_of_several_ranks():
        return
    around(library.Trainer, "__init__")(functools.partial(_make_trainer, library.__name__))
    around(library.Trainer, "fit")(_fit)
    around(library.Trainer, "predict")(functools.partial(_predict, library.callbacks.BasePredictionWriter))
    around(library.LightningModule, "log")(_log)
    around(library.trainer.call, "_call_setup_hook")(_set_up)
    around(library.trainer.connectors.data_connector._DataConnector, "_prepare_dataloader")(_share_stream)
    around(library.loops._TrainingEpochLoop, "_get_monitor_value")(_monitored_value)


def adapt_fabric(library: Any) -> None:
    if is_one_of_several_ranks():
        around(library.Fabric, "__init__")(functools.partial(_make_fabric, library.__name__))
        around(library.Fabric, "setup", "setup_module")(_set_up_module)
        random_state.watch(library.Fabric, "setup_dataloaders")


def _make_trainer(package: str, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Creates a `Trainer` with the job's shape, unless its arguments ask for a single device."""
    shape, given = shape_of_this_job(), _given(kwargs)
    if f"{package}.cli" in sys.modules and given.get("num_nodes") == 1:
        del given["num_nodes"]  # LightningCLI passes every default
    # Lightning advises a trainer of one device for testing, so only its `fit` is an error.
    if is_for_one_process(given, shape) and "strategy" not in given:
        original(trainer, *args, **kwargs)
        return
    original(trainer, *args, **_fitted(package, kwargs, given, shape))
    if "strategy" not in given:
        _with_default_strategy.add(trainer)
        if device_count(given.get("devices", 1)) == 1:
            _written_for_one.add(trainer)


def _make_fabric(package: str, original: Any, fabric: Any, *args: Any, **kwargs: Any) -> None:
    """Creates a `Fabric` with the job's shape, and launches it if the code chose no strategy."""
    shape, given = shape_of_this_job(), _given(kwargs)
    original(fabric, *args, **_fitted(package, kwargs, given, shape))
    check_world("Fabric", fabric.world_size, shape)
    if "strategy" not in given:  # code for one device need not call `launch`
        _with_default_strategy.add(fabric)
        fabric.launch()


def _fit(original: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Fits if the trainer has all the job's ranks, and then gives the other nodes its checkpoints."""
    shape = shape_of_this_job()
    if trainer.world_size != shape.world_size:
        check(LIGHTNING, {"devices": trainer.num_devices, "num_nodes": trainer.num_nodes}, shape)
        check_world(LIGHTNING, trainer.world_size, shape)
    result = _set_up_module(original, trainer, model, *args, **kwargs)
    if len(shape.procs) > 1:
        best_checkpoints.share_files(trainer)
    return result


def _set_up_module(original: Any, owner: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Turns the default strategy's search for unused parameters on or off, as the module allows."""
    options = getattr(owner.strategy, "_ddp_kwargs", {})
    if "find_unused_parameters" in options and owner in _with_default_strategy:
        options["find_unused_parameters"] = unused_parameters.can_search(module)
    return original(owner, module, *args, **kwargs)


def _predict(writer: type, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Predicts all rows on each rank, since Lightning would return only this rank's."""
    connector = getattr(trainer, "_accelerator_connector", None)
    shares_rows = getattr(connector, "use_distributed_sampler", False)
    writes_rows = any(isinstance(each, writer) for each in trainer.callbacks)
    if not (connector and shares_rows and trainer in _written_for_one) or writes_rows:
        return original(trainer, *args, **kwargs)
    connector.use_distributed_sampler = False
    try:
        return original(trainer, *args, **kwargs)
    finally:
        connector.use_distributed_sampler = True


def _log(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Reduces evaluation metrics over all ranks. Each rank would otherwise act on its own share's."""
    hook = getattr(model, "_current_fx_name", None)
    # Code that knows about ranks may log at an epoch's end on rank 0 alone, which would wait for ever.
    is_evaluating = hook in _EVALUATION_STEPS or (hook in _EVALUATION_ENDS and rank_use.ignores_ranks)
    is_by_epoch = len(args) < 5 and not (kwargs.get("on_step") or kwargs.get("rank_zero_only"))
    if is_evaluating and is_by_epoch and model.trainer in _written_for_one:
        kwargs["sync_dist"] = True
    return original(model, *args, **kwargs)


def _set_up(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `setup` from rank 0's random state, so that a split is the same on all ranks.

    The states may differ by now, since only one rank of a node runs `prepare_data`.
    """
    if trainer not in _written_for_one:
        return original(trainer, *args, **kwargs)
    own = list(library_settings.generator_states())
    library_settings.restore(trainer.strategy.broadcast(own))
    try:
        return original(trainer, *args, **kwargs)
    finally:
        if not (trainer.is_global_zero or rank_use.ignores_ranks):
            library_settings.restore(own)


def _share_stream(original: Any, connector: Any, *args: Any, **kwargs: Any) -> Any:
    """Shares out a training loader over an `IterableDataset`, unless the code may have done so."""
    loader, trainer = original(connector, *args, **kwargs), connector.trainer
    data = sys.modules["torch"].utils.data
    is_stream = type(loader) is data.DataLoader and isinstance(loader.dataset, data.IterableDataset)
    is_left_to_job = rank_use.ignores_ranks and trainer in _written_for_one
    if is_stream and is_left_to_job and kwargs.get("mode") == "train":
        return SharedStream(loader, trainer.global_rank, trainer.world_size)
    return loader


def _monitored_value(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives `ReduceLROnPlateau` the mean over all ranks, or their learning rates and weights would differ."""
    value, trainer = original(loop, *args, **kwargs), loop.trainer
    if trainer in _written_for_one and value is not None:
        return trainer.strategy.reduce(value.to(trainer.strategy.root_device, copy=True), reduce_op="mean")
    return value


def _given(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that say something of the job's shape."""
    given = {name: kwargs[name] for name in _OF_SHAPE if kwargs.get(name) not in (None, "auto")}
    if device_count(given.get("devices")) is None:
        given.pop("devices", None)
    if not isinstance(given.get("strategy", ""), str):
        given["strategy"] = Strategy.of(given["strategy"])
    return given


def _fitted(package: str, kwargs: dict[str, Any], given: dict[str, Any], shape: JobShape) -> dict[str, Any]:
    """Returns the arguments with the job's values for those that are not `given`."""
    if is_rehearsal():
        given = {name: given[name] for name in given if not problems(LIGHTNING, {name: given[name]}, shape)}
    check(LIGHTNING, given, shape)
    strategies = import_module(f"{package}.strategies")
    known = getattr(strategies, "StrategyRegistry", None) or getattr(strategies, "STRATEGY_REGISTRY", ())
    own = {
        "accelerator": "auto" if shape.has_gpus else "cpu",
        "devices": shape.procs[0],
        "num_nodes": len(shape.procs),
        "strategy": _ALLOWS_UNUSED if _ALLOWS_UNUSED in known else "ddp",
    }
    if any(getattr(kwargs.get("strategy"), name, None) for name in ("accelerator", "parallel_devices")):
        del own["accelerator"], own["devices"]
    return {**kwargs, **{name: value for name, value in own.items() if name not in given}}
