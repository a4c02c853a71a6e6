"""Reports what Hugging Face's `Trainer` gives to its callbacks' `on_log`, at `global_step`."""

from __future__ import annotations

import math
import weakref
from typing import Any

from ..wrapping import listen
from .reporting import mute_writers, report

_NOT_METRICS = ("total_flos", "_runtime", "_preparation_time", "_compilation_time")  # the ends of names
_POINTS = 100  # in the curve of a run that logs no loss

# By a trainer's callback handler: the last step whose loss was reported, and the sum of losses then.
_sums: weakref.WeakKeyDictionary[Any, tuple[int, float]] = weakref.WeakKeyDictionary()


def adapt(module: Any) -> None:
    listen(module.CallbackHandler, "on_log", after=_on_log)
    listen(
        module.CallbackHandler, "on_train_begin", before=lambda handler, *_, **__: _sums.pop(handler, None)
    )
    listen(module.Trainer, "_maybe_log_save_evaluate", before=_report_unlogged_loss)


def mute_tensorboard(integrations: Any) -> None:
    mute_writers(integrations.TensorBoardCallback, "on_log")


def _on_log(handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
    if state.is_world_process_zero:
        values = {
            name: logs[name] for name in logs if name != "epoch" and not str(name).endswith(_NOT_METRICS)
        }
        report(state.global_step, values)


def _report_unlogged_loss(trainer: Any, tr_loss: Any, *_: Any, **__: Any) -> None:
    """Reports the mean loss of the latest steps, in a run too short for `logging_steps`, or with no logging.

    `tr_loss` is this rank's sum of losses since the trainer last logged. No callback is given it.
    """
    state, strategy = trainer.state, trainer.args.logging_strategy
    is_logged = strategy == "epoch" or (strategy == "steps" and state.logging_steps <= state.max_steps)
    if is_logged or not state.is_world_process_zero or trainer.control.should_log:
        return
    if tr_loss.device.type == "xla":  # reading an XLA tensor on only one rank may hang all ranks
        return
    step, start = state.global_step, trainer._globalstep_last_logged
    if step % math.ceil(state.max_steps / _POINTS) and step < state.max_steps:
        return
    last_step, last_sum = _sums.get(trainer.callback_handler, (start, 0.0))
    if last_step < start:  # the trainer has logged since, which empties its sum
        last_step, last_sum = start, 0.0
    if step > last_step:
        total = tr_loss.item()
        _sums[trainer.callback_handler] = step, total
        report(step, {"loss": (total - last_sum) / (step - last_step)})
