"""Resumes Hugging Face's `Trainer`."""

from __future__ import annotations

import functools
import os
from typing import Any

from ..wrapping import around
from .identity import Identity
from .training import Training, can_follow

_SETTINGS = (
    *("learning_rate", "weight_decay", "optim", "lr_scheduler_type", "warmup_steps", "save_strategy"),
    *("save_steps", "save_only_model", "per_device_train_batch_size", "gradient_accumulation_steps"),
)
_PLANNING = "set_initial_training_values"  # older versions lack this method

_running: dict[Any, Training] = {}  # by trainer


def adapt(library: Any) -> None:
    trainer, load = library.Trainer, library.TrainerState.load_from_json.__func__
    around(trainer, "train")(_train)
    around(trainer, "_save_checkpoint")(_save)
    around(trainer, "log")(_log)
    around(trainer, _PLANNING)(_plan)
    around(library.CallbackHandler, "on_save")(_on_save)
    library.TrainerState.load_from_json = classmethod(functools.partial(_load_state, load))


def _train(
    train: Any, trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Trains from an earlier attempt's checkpoint if there is one, and records the training's end."""
    if trial is not None or trainer in _running or not can_follow(trainer.args.world_size):
        return train(trainer, resume_from_checkpoint, trial, *args, **kwargs)
    training = Training(_identity_of(trainer), [trainer.args.output_dir], resume_from_checkpoint)
    _running[trainer] = training
    try:
        # Without `_plan`, the library would make one more step after its last.
        if training.resumed and (hasattr(trainer, _PLANNING) or not training.resumed.is_over):
            resume_from_checkpoint = training.checkpoint
            _restore_callbacks(trainer, training.state_at_save().values)
        output = train(trainer, resume_from_checkpoint, trial, *args, **kwargs)
    finally:
        del _running[trainer]
    state = trainer.state
    ended = {"output": output, "history": state.log_history, "epochs": state.num_train_epochs}
    ended = training.end(state.global_step, ended)
    state.log_history, state.num_train_epochs = ended["history"], ended["epochs"]
    return ended["output"]


def _save(save: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Saves a checkpoint, and keeps it unless it has only the model."""
    if not (training := _running.get(trainer)):
        save(trainer, *args, **kwargs)
        return
    step = trainer.state.global_step
    folder = os.path.join(trainer.args.output_dir, f"checkpoint-{step}")
    with training.saving(is_needed=trainer.control.should_training_stop):
        training.prepare(folder)
        save(trainer, *args, **kwargs)
        if not getattr(trainer.args, "save_only_model", False):
            best, is_over = trainer.state.best_model_checkpoint, trainer.control.should_training_stop
            training.keep(folder, [best], _states_of_callbacks(trainer), step, is_over)


def _on_save(on_save: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the callbacks' `on_save`, and keeps any changes that they make to the checkpoint."""
    control = on_save(handler, *args, **kwargs)
    for trainer, training in _running.items():
        if trainer.callback_handler is handler:
            training.keep_changes()
    return control


def _load_state(load: Any, cls: type, json_path: str) -> Any:
    """Points the best checkpoint, whose path may be an earlier attempt's, into the present folder."""
    loaded = load(cls, json_path)
    for trainer, training in _running.items():
        best = loaded.best_model_checkpoint
        if best and training.resumed and os.path.dirname(json_path) == training.checkpoint:
            moved = os.path.join(trainer.args.output_dir, os.path.basename(best))
            loaded.best_model_checkpoint = moved if os.path.isdir(moved) else best
    return loaded


def _log(log: Any, trainer: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Logs as usual, but repeats the summary of a training that had ended, whose loss would now be 0."""
    ended = _running[trainer].earlier_end(trainer.state.global_step) if trainer in _running else None
    if ended and "train_loss" in logs:
        logs = {**ended.values["output"].metrics}
    log(trainer, logs, *args, **kwargs)


def _plan(plan: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Plans no epochs for a training that is over, since the library tests for the end only after a step."""
    epochs, *others, most_steps = plan(trainer, *args, **kwargs)
    resumed = _running[trainer].resumed if trainer in _running else None
    is_over = resumed and (resumed.is_over or resumed.step >= most_steps)
    return 0 if is_over else epochs, *others, most_steps


def _identity_of(trainer: Any) -> Identity:
    args = trainer.args
    settings = [getattr(args, name, None) for name in _SETTINGS]
    length = args.num_train_epochs, args.max_steps
    data = args.output_dir, args.seed, trainer.train_dataset
    return Identity.of("transformers", trainer.model, settings, length, data)


def _states_of_callbacks(trainer: Any) -> dict[str, Any]:
    """Returns what callbacks have counted, such as early stopping. By default the library forgets it."""
    return {key: each.state().get("attributes", {}) for key, each in _stateful_callbacks(trainer).items()}


def _restore_callbacks(trainer: Any, states: dict[str, Any]) -> None:
    for key, callback in _stateful_callbacks(trainer).items():
        for name, value in states.get(key, {}).items():
            setattr(callback, name, value)


def _stateful_callbacks(trainer: Any) -> dict[str, Any]:
    callbacks = trainer.callback_handler.callbacks
    stateful = [
        each for each in callbacks if "ExportableState" in (cls.__name__ for cls in type(each).__mro__)
    ]
    return {f"{number} {type(each).__name__}": each for number, each in enumerate(stateful)}
