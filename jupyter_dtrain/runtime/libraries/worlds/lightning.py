"""Gives Lightning's `Trainer` and `Fabric` the job's shape, in place of the arguments that were left out."""

from __future__ import annotations

import functools
import sys
import weakref
from importlib import import_module
from typing import Any

from ...changes import library_settings
from . import best_checkpoints
from .arguments import LIGHTNING, Strategy, check, check_world, device_count, is_for_one_process, problems
from .huggingface import recomputes_activations
from .shape import JobShape, is_one_of_several_ranks, is_rehearsal, shape_of_this_job

_OF_SHAPE = ("accelerator", "devices", "num_nodes", "strategy")
_ALLOWS_UNUSED = "ddp_find_unused_parameters_true"  # one process allows unused parameters too
_EVALUATION_STEPS = ("validation_step", "test_step")

# The trainers that name no strategy and at most one device, and so were written for one process.
_written_for_one: weakref.WeakSet[Any] = weakref.WeakSet()


def adapt_trainer(module: Any) -> None:
    if not is_one_of_several_ranks():
        return
    package, cls = module.__name__.rsplit(".", 2)[0], module.Trainer
    original_init, original_fit, original_predict = cls.__init__, cls.fit, cls.predict

    @functools.wraps(original_init)
    def initialise(trainer: Any, *args: Any, **kwargs: Any) -> None:
        shape, given = shape_of_this_job(), _given(kwargs)
        if f"{package}.cli" in sys.modules and given.get("num_nodes") == 1:
            del given["num_nodes"]  # LightningCLI passes every default
        # Lightning advises a trainer of one device for testing, so only its `fit` is an error.
        if is_for_one_process(given, shape) and "strategy" not in given:
            original_init(trainer, *args, **kwargs)
            return
        original_init(trainer, *args, **_fitted(package, kwargs, given, shape))
        if "strategy" not in given and device_count(given.get("devices", 1)) == 1:
            _written_for_one.add(trainer)

    @functools.wraps(original_fit)
    def fit(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        shape = shape_of_this_job()
        if trainer.world_size != shape.world_size:
            sizes = {"devices": trainer.num_devices, "num_nodes": trainer.num_nodes}
            check(LIGHTNING, sizes, shape)
            check_world(LIGHTNING, trainer.world_size, shape)
        if trainer in _written_for_one and hasattr(model, "modules") and recomputes_activations(model):
            getattr(trainer.strategy, "_ddp_kwargs", {}).pop("find_unused_parameters", None)
        result = original_fit(trainer, model, *args, **kwargs)
        if len(shape.procs) > 1:
            best_checkpoints.share_files(trainer)
        return result

    @functools.wraps(original_predict)
    def predict(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Predicts all rows on each rank, since Lightning would return only this rank's."""
        connector = getattr(trainer, "_accelerator_connector", None)
        shares_rows = getattr(connector, "use_distributed_sampler", False)
        writer = import_module(f"{package}.callbacks").BasePredictionWriter
        writes_rows = any(isinstance(each, writer) for each in trainer.callbacks)
        if not (connector and shares_rows and trainer in _written_for_one) or writes_rows:
            return original_predict(trainer, *args, **kwargs)
        connector.use_distributed_sampler = False
        try:
            return original_predict(trainer, *args, **kwargs)
        finally:
            connector.use_distributed_sampler = True

    cls.__init__, cls.fit, cls.predict = initialise, fit, predict


def adapt_setup(module: Any) -> None:
    """Runs `setup` from rank 0's random state, so that a split is the same on all ranks.

    The states may differ by now, since only one rank of a node runs `prepare_data`.
    """
    original = module._call_setup_hook

    @functools.wraps(original)
    def call_setup_hook(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer not in _written_for_one:
            return original(trainer, *args, **kwargs)
        own = list(library_settings.generator_states())
        library_settings.restore(trainer.strategy.broadcast(own))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            if not trainer.is_global_zero:
                library_settings.restore(own)

    if is_one_of_several_ranks():
        module._call_setup_hook = call_setup_hook


def adapt_module(module: Any) -> None:
    """Reduces evaluation metrics over all ranks. Each rank would otherwise act on its own share's."""
    original = module.LightningModule.log

    @functools.wraps(original)
    def log(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_evaluating = getattr(model, "_current_fx_name", None) in _EVALUATION_STEPS
        is_by_epoch = len(args) < 5 and not (kwargs.get("on_step") or kwargs.get("rank_zero_only"))
        if is_evaluating and is_by_epoch and model.trainer in _written_for_one:
            kwargs["sync_dist"] = True
        return original(model, *args, **kwargs)

    if is_one_of_several_ranks():
        module.LightningModule.log = log


def adapt_fabric(module: Any) -> None:
    package, original = module.__name__.rpartition(".")[0], module.Fabric.__init__

    @functools.wraps(original)
    def initialise(fabric: Any, *args: Any, **kwargs: Any) -> None:
        shape = shape_of_this_job()
        original(fabric, *args, **_fitted(package, kwargs, _given(kwargs), shape))
        check_world("Fabric", fabric.world_size, shape)
        if "strategy" not in _given(kwargs):  # code for one device need not call `launch`
            fabric.launch()

    if is_one_of_several_ranks():
        module.Fabric.__init__ = initialise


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
