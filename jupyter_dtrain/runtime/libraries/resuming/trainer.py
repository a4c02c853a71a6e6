"""Resumes Hugging Face's `Trainer`. Its classes are wrapped, so that the user's objects gain nothing."""

from __future__ import annotations

import functools
import os
from typing import Any

from .identity import Identity
from .training import Training, can_follow

_SETTINGS = (
    *("learning_rate", "weight_decay", "optim", "lr_scheduler_type", "warmup_steps", "save_strategy"),
    *("save_steps", "save_only_model", "per_device_train_batch_size", "gradient_accumulation_steps"),
)

_running: dict[Any, Training] = {}  # by trainer


def adapt(library: Any) -> None:
    trainer, handler, state = library.Trainer, library.CallbackHandler, library.TrainerState
    train, save, log = trainer.train, trainer._save_checkpoint, trainer.log
    on_save, load = handler.on_save, state.load_from_json
    plan = getattr(trainer, "set_initial_training_values", None)

    @functools.wraps(train)
    def resuming(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None or self in _running or not can_follow(self.args.world_size):
            return train(self, resume_from_checkpoint, trial, *args, **kwargs)
        training = _running[self] = Training(
            _identity_of(self), [self.args.output_dir], resume_from_checkpoint
        )
        try:
            # Without `plan`, the library would make one more step after its last.
            if training.resumed and (plan or not training.resumed.is_over):
                resume_from_checkpoint = training.checkpoint
                _restore_callbacks(self, training.state_at_save().values)
            output = train(self, resume_from_checkpoint, trial, *args, **kwargs)
        finally:
            del _running[self]
        state = self.state
        ended = {"output": output, "history": state.log_history, "epochs": state.num_train_epochs}
        ended = training.end(state.global_step, ended)
        state.log_history, state.num_train_epochs = ended["history"], ended["epochs"]
        return ended["output"]

    @functools.wraps(save)
    def keeping(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (training := _running.get(self)):
            save(self, *args, **kwargs)
            return
        step = self.state.global_step
        folder = os.path.join(self.args.output_dir, f"checkpoint-{step}")
        with training.saving(is_needed=self.control.should_training_stop):
            training.prepare(folder)
            save(self, *args, **kwargs)
            if not getattr(self.args, "save_only_model", False):
                best, is_over = self.state.best_model_checkpoint, self.control.should_training_stop
                training.keep(folder, [best], _states_of_callbacks(self), step, is_over)

    @functools.wraps(on_save)
    def keeping_changes(self: Any, *args: Any, **kwargs: Any) -> Any:
        control = on_save(self, *args, **kwargs)
        for each, training in _running.items():
            if each.callback_handler is self:
                training.keep_changes()
        return control

    @functools.wraps(load.__func__)
    def loading(cls: type, json_path: str) -> Any:
        """Points the best checkpoint, whose path may be an earlier attempt's, into the present folder."""
        loaded = load.__func__(cls, json_path)
        for each, training in _running.items():
            best = loaded.best_model_checkpoint
            if best and training.resumed and os.path.dirname(json_path) == training.checkpoint:
                moved = os.path.join(each.args.output_dir, os.path.basename(best))
                loaded.best_model_checkpoint = moved if os.path.isdir(moved) else best
        return loaded

    @functools.wraps(log)
    def logging(self: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Logs the summary of a training that had ended. The library would now give it a loss of 0."""
        ended = _running[self].earlier_end(self.state.global_step) if self in _running else None
        log(
            self,
            {**ended.values["output"].metrics} if ended and "train_loss" in logs else logs,
            *args,
            **kwargs,
        )

    def planning(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Leaves no epoch to a training that is over, since the library checks only after a step."""
        epochs, *others, most_steps = plan(self, *args, **kwargs)  # type: ignore[misc]
        resumed = _running[self].resumed if self in _running else None
        is_over = resumed and (resumed.is_over or resumed.step >= most_steps)
        return 0 if is_over else epochs, *others, most_steps

    trainer.train, trainer._save_checkpoint, trainer.log = resuming, keeping, logging
    handler.on_save, state.load_from_json = keeping_changes, classmethod(loading)
    if plan:
        trainer.set_initial_training_values = functools.wraps(plan)(planning)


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
