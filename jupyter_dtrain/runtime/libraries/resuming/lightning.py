"""Resumes Lightning's `fit`."""

from __future__ import annotations

import contextlib
import csv
import inspect
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..wrapping import around
from .identity import Identity
from .training import Training, can_follow

_SAVING_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end", "on_train_end")


class _Fit:
    """Holds the state of one call of `fit`."""

    def __init__(self, training: Training) -> None:
        self.training, self.is_in_loop = training, False
        self._exits: contextlib.ExitStack | None = None  # set within `one_save`
        self._latest: str | None = None  # None until something is saved, and "" if only weights are saved

    @contextlib.contextmanager
    def one_save(self, trainer: Any) -> Iterator[None]:
        """Treats all that is saved and deleted inside as one save, such as the best and the last file."""
        if self._exits:
            yield
            return
        with contextlib.ExitStack() as self._exits:
            try:
                yield
                if self._latest or (self._latest is not None and self.training.step == trainer.global_step):
                    self._keep(trainer, self._latest)
            finally:
                self._exits = self._latest = None

    def before_saving(self, path: str, *, is_whole: bool) -> None:
        """Notes a file that is about to be saved. `is_whole` is False if it will have only weights."""
        if self._latest is None and self._exits:
            self._exits.enter_context(self.training.saving())
        self._latest = path if is_whole else self._latest or ""
        self.training.prepare(path)

    def _keep(self, trainer: Any, latest: str) -> None:
        if writer := getattr(trainer.strategy.checkpoint_io, "_executor", None):
            writer.submit(int).result()  # waits for the one thread of `AsyncCheckpointIO`
        states = {each.state_key: _on_cpu(each.state_dict()) for each in trainer.checkpoint_callbacks}
        needed = [
            state.get(key) for state in states.values() for key in ("best_model_path", "last_model_path")
        ]
        values = {"callbacks": states, **_logged(trainer)}
        self.training.keep(latest, needed, values, trainer.global_step, trainer.should_stop)


_fits: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()  # by trainer


def adapt(library: Any) -> None:
    connector = library.trainer.connectors.checkpoint_connector._CheckpointConnector
    around(library.loops._FitLoop, "run")(_run_loop)
    around(connector, "resume_start")(_resume)
    around(connector, "dump_checkpoint")(_dump)
    around(library.Trainer, "fit")(_fit)
    around(library.Trainer, "save_checkpoint")(_save)
    around(library.callbacks.ModelCheckpoint, *_SAVING_HOOKS)(_in_one_save)


def _resume(start: Any, connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Loads an earlier attempt's checkpoint in place of `ckpt_path`, if there is one.

    By the time Lightning loads a checkpoint, the ranks are connected and the folders are chosen.
    """
    trainer = connector.trainer
    only_tunes = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
    if trainer.state.fn != "fit" or trainer in _fits or only_tunes or not can_follow(trainer.world_size):
        return start(connector, checkpoint_path, *args, **kwargs)
    folders = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
    training = Training(_identity_of(trainer, folders), folders, checkpoint_path)
    _fits[trainer] = _Fit(training)
    if not training.resumed:
        return start(connector, checkpoint_path, *args, **kwargs)
    # The checkpoint is the job's own, and its hyperparameters may be any objects.
    options = {"weights_only": False} if "weights_only" in inspect.signature(start).parameters else {}
    start(connector, training.checkpoint, **options)
    connector._ckpt_path = checkpoint_path  # the code reads it as `trainer.ckpt_path`
    states, loaded = training.state_at_save().values["callbacks"], connector._loaded_checkpoint
    for each, folder in zip(trainer.checkpoint_callbacks, folders):
        if "dirpath" in (state := states.get(each.state_key, {})) and folder:
            loaded["callbacks"][each.state_key] = _moved(state, state["dirpath"], folder)
    return None


def _dump(dump: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes the best checkpoint's path relative, since the kernel's trainer takes it from a loaded file."""
    checkpoint = dump(*args, **kwargs)
    states = checkpoint.get("callbacks", {})
    for key, state in states.items():
        if isinstance(state, dict) and isinstance(best := state.get("best_model_path"), str):
            states[key] = {**state, "best_model_path": best.removeprefix(f"{os.getcwd()}/")}
    return checkpoint


def _run_loop(run: Any, loop: Any) -> None:
    """Runs the training loop from the saved metrics and random state, and records its end."""
    trainer = loop.trainer
    if not (fit := _fits.get(trainer)) or _is_tuning():
        run(loop)
        return
    training, fit.is_in_loop = fit.training, True
    if training.resumed:
        state = training.state_at_save()
        _restore_logged(trainer, state.values)
        state.restore_generators()  # the library saves none
        trainer.should_stop |= training.resumed.is_over
        loop.setup_data()
    if training.resumed and loop.skip:  # the hooks at the end may still change the weights
        loop.reset()
        loop.on_run_start()
        loop.on_run_end()
    else:
        run(loop)
    fit.is_in_loop = False
    ended = {**_logged(trainer), "should_stop": trainer.should_stop}
    if (earlier := training.end(trainer.global_step, ended)) is not ended:
        _restore_logged(trainer, earlier)
        trainer.should_stop = earlier["should_stop"]


def _fit(fit: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return fit(trainer, *args, **kwargs)
    finally:
        _fits.pop(trainer, None)


def _save(
    save: Any, trainer: Any, filepath: Any, weights_only: Any = False, *args: Any, **kwargs: Any
) -> Any:
    """Saves a checkpoint, and keeps it if the training loop is running."""
    if not (fit := _fits.get(trainer)) or not fit.is_in_loop:
        return save(trainer, filepath, weights_only, *args, **kwargs)
    with fit.one_save(trainer):
        fit.before_saving(str(filepath), is_whole=not weights_only)
        return save(trainer, filepath, weights_only, *args, **kwargs)


def _in_one_save(hook: Any, callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Runs a hook of `ModelCheckpoint`, and treats all that it saves and deletes as one save."""
    with _fits[trainer].one_save(trainer) if trainer in _fits else contextlib.nullcontext():
        hook(callback, trainer, *args, **kwargs)


def _is_tuning() -> bool:
    """Tells whether a search for the learning rate or batch size runs the loop, which it then undoes."""
    frame = inspect.currentframe()
    while frame and ".tuner." not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None


def _identity_of(trainer: Any, folders: list[Any]) -> Identity:
    model = trainer.lightning_module
    numbers = {name: each for name, each in model.hparams.items() if isinstance(each, (int, float))}
    settings = [
        {name: each for name, each in numbers.items() if "seed" not in str(name)},
        [getattr(model, name, None) for name in ("lr", "learning_rate")],
        [trainer.accumulate_grad_batches, *(each.state_key for each in trainer.checkpoint_callbacks)],
    ]
    loaders = getattr(getattr(trainer.fit_loop, "_data_source", None), "instance", None)
    data = folders, dict(model.hparams), os.environ.get("PL_GLOBAL_SEED"), loaders
    return Identity.of("lightning", model, settings, (trainer.max_epochs, trainer.max_steps), data)


def _moved(value: Any, old: str, new: str) -> Any:
    """Returns a callback's state with its paths moved from `old` to `new`, so that it finds its files."""
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(each, old, new) for key, each in value.items()}
    is_inside = isinstance(value, str) and f"{value}/".startswith(f"{old}/")
    return f"{new}{value[len(old) :]}" if is_inside else value


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(each) for key, each in value.items()}
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _logged(trainer: Any) -> dict[str, Any]:
    """Returns the last metrics, and the rows of each `CSVLogger`. The code may read both after `fit`."""
    tables = []
    for writer in _csv_writers(trainer):
        rows = []
        with contextlib.suppress(FileNotFoundError), open(writer.metrics_file_path, newline="") as file:
            rows = [{key: each for key, each in row.items() if each} for row in csv.DictReader(file)]
        tables.append([*rows, *writer.metrics])
    return {"metrics": _on_cpu(dict(trainer.callback_metrics)), "tables": tables}


def _restore_logged(trainer: Any, logged: dict[str, Any]) -> None:
    trainer.callback_metrics.update(logged["metrics"])
    for writer, rows in zip(_csv_writers(trainer), logged["tables"]):
        with contextlib.suppress(FileNotFoundError):
            os.remove(writer.metrics_file_path)
        writer.metrics, writer.metrics_keys = list(rows), []


def _csv_writers(trainer: Any) -> list[Any]:
    loggers = [each for each in trainer.loggers if type(each).__name__ == "CSVLogger"]
    writers = [each.experiment for each in loggers if trainer.is_global_zero and "://" not in each.log_dir]
    return [each for each in writers if hasattr(each, "metrics_keys")]  # older ones rewrite the whole file
