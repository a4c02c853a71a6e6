"""Makes Accelerate, and so `Trainer`, join all ranks. Without this, it does so only on GPUs."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import rank_use
from ..wrapping import around
from . import best_checkpoints, random_state, unused_parameters
from .arguments import ACCELERATE, TRANSFORMERS, check, check_world
from .shape import gpu_count, is_one_of_several_ranks, is_rehearsal, shape_of_this_job


def adapt_state(module: Any) -> None:
    around(module.PartialState, "__init__")(_join_ranks)


def adapt_arguments(module: Any) -> None:
    if is_one_of_several_ranks():
        around(module.TrainingArguments, "__post_init__")(_check_arguments)


def adapt_trainer(module: Any) -> None:
    if is_one_of_several_ranks():
        from . import loss_scale  # it imports torch

        around(module.Trainer, "train")(_train)
        around(module.Trainer, "save_model")(_save_model)
        around(module.Trainer, "compute_loss")(loss_scale.compute_loss)


def adapt_accelerator(module: Any) -> None:
    if is_one_of_several_ranks():
        around(module.Accelerator, "prepare_model")(_prepare_model)
        random_state.watch(module.Accelerator, "prepare_data_loader")


def _join_ranks(original: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    """Creates Accelerate's state with a world of all ranks. On CPUs, that takes `cpu=True`."""
    if not is_one_of_several_ranks():
        original(state, cpu or _is_started_by_code_on_cpu(), **kwargs)
        return
    if not state._shared_state:  # later calls, of which there are many, only read the shared state
        shape = shape_of_this_job()
        if not is_rehearsal():
            check(ACCELERATE, {"cpu": cpu, **kwargs}, shape)
        elif not shape.has_gpus:
            kwargs.pop("backend", None)
        uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        cpu = cpu or not (shape.has_gpus or uses_deepspeed)
    original(state, cpu, **kwargs)
    if state.num_processes != int(os.environ["DTRAIN_WORLD_SIZE"]):
        check_world(ACCELERATE, state.num_processes, shape_of_this_job())


def _check_arguments(original: Any, arguments: Any, *args: Any, **kwargs: Any) -> None:
    """Checks `TrainingArguments` before Accelerate sees them, so that an error has the names as written."""
    if "torch" in sys.modules and not is_rehearsal():
        check(TRANSFORMERS, vars(arguments), shape_of_this_job())
    original(arguments, *args, **kwargs)


def _train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Trains if the trainer has all the job's ranks, and then gives the other nodes the best weights."""
    shape = shape_of_this_job()
    check_world(TRANSFORMERS, trainer.args.world_size, shape)
    result = original(trainer, *args, **kwargs)
    if len(shape.procs) > 1:
        best_checkpoints.share_weights(trainer)
    return result


def _save_model(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Makes all ranks wait for rank 0's save, since the code's next line may load it."""
    original(trainer, *args, **kwargs)
    caller = sys._getframe(2).f_globals.get("__name__")
    if rank_use.ignores_ranks and caller == "__main__":  # other code may save on rank 0 alone
        trainer.accelerator.wait_for_everyone()


def _prepare_model(original: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Prepares a model for DDP, with a search for unused parameters unless the code has chosen options."""
    if not _would_wrap(accelerator, model) or kwargs.get("evaluation_mode"):
        return original(accelerator, model, *args, **kwargs)
    # A model that the kernel has prepared is marked, and would get no wrapper to average its gradients.
    vars(model).pop("_is_accelerate_prepared", None)
    given = accelerator.ddp_handler
    if given is None and unused_parameters.can_search(model):
        options = sys.modules["accelerate"].DistributedDataParallelKwargs
        accelerator.ddp_handler = options(find_unused_parameters=True)
    try:
        return original(accelerator, model, *args, **kwargs)
    finally:
        accelerator.ddp_handler = given


def _would_wrap(accelerator: Any, model: Any) -> bool:
    """Tells whether the model belongs in a `DistributedDataParallel`, and is not in one yet."""
    is_data_parallel = accelerator.distributed_type.value.startswith("MULTI_")
    wrapper = sys.modules["torch"].nn.parallel.DistributedDataParallel
    is_wrapped = any(isinstance(part, wrapper) for part in model.modules())
    return is_data_parallel and not (is_wrapped or getattr(accelerator, "parallelism_config", None))


def _is_started_by_code_on_cpu() -> bool:
    """Tells whether the job's own launcher, such as `notebook_launcher`, started this rank with no GPU."""
    is_started = "DTRAIN_SPAWNS_RANKS" in os.environ and "LOCAL_RANK" in os.environ
    is_one_of_several = os.environ.get("WORLD_SIZE", "1") != "1"
    return is_started and is_one_of_several and "PJRT_DEVICE" not in os.environ and not gpu_count()
