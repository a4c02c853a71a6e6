"""Reports the values of Lightning's `self.log`, at `global_step`, and those of Fabric's `log`.

It listens to the part of a trainer that feeds its loggers, which runs even if there are none. A callback
would have to ask for an epoch's values before Lightning does, and so compute them too early.
"""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from importlib import import_module
from typing import Any

from ...frameworks.process_groups import own_rank
from ...protocol.events import FROM_WRITER
from ..wrapping import listen
from .reporting import are_writers_muted, mute_writers, report

# Reading a value waits for the GPU. So the gap between reports is 1% of the batches so far, or a second.
_SHARE_APART, _SECONDS_APART = 0.01, 1


class _Pace:
    """Chooses which batches of a loop to report, in addition to those that Lightning logs."""

    def __init__(self) -> None:
        self._batches, self._next_batch, self._next_time = 0, 0, 0.0

    def is_due(self, is_wanted: bool) -> bool:
        self._batches += 1
        now = time.monotonic()
        if is_due := is_wanted or self._batches >= self._next_batch or now >= self._next_time:
            self._next_batch = self._batches + 1 + int(self._batches * _SHARE_APART)
            self._next_time = now + _SECONDS_APART
        return is_due


class _Progress:
    """Holds what a trainer's reports need to remember between batches."""

    def __init__(self) -> None:
        self.paces: defaultdict[str, _Pace] = defaultdict(_Pace)  # by stage, such as "train"
        self.evaluated: dict[str, Any] = {}  # the values of the present evaluation's loaders so far


_progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()  # by logger connector


def adapt(library: Any) -> None:
    module = library.trainer.connectors.logger_connector.logger_connector
    connector = getattr(module, "_LoggerConnector", None) or module.LoggerConnector  # the name before 2.0
    for name, listener in (
        ("update_train_step_metrics", _on_train_batch),
        ("update_train_epoch_metrics", _on_train_epoch),
        ("update_eval_step_metrics", _on_evaluation_batch),
        ("log_eval_end_metrics", _on_evaluation_end),
    ):
        mute_writers(connector, name)
        listen(connector, name, before=listener)
    listen(connector, "update_eval_epoch_metrics", after=_on_evaluated_loader)


def adapt_fabric(library: Any) -> None:
    mute_writers(library.Fabric, "log_dict")
    listen(library.Fabric, "log_dict", after=_on_fabric_log)
    # A trainer's default loggers extend these. `LearningRateMonitor` gives its values straight to them.
    loggers = import_module(f"{library.__name__}.loggers")
    listen(loggers.CSVLogger, "log_metrics", after=_on_csv_row)
    mute_writers(loggers.TensorBoardLogger, "log_hyperparams")  # it writes `hp_metric=-1`


def _on_train_batch(connector: Any) -> None:
    trainer = connector.trainer
    if trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return
    is_last = trainer.is_last_batch or trainer.global_step == trainer.max_steps
    _report_batch(connector, trainer.global_step, is_last)


def _on_evaluation_batch(connector: Any, step: int | None = None) -> None:
    _report_batch(connector, step, is_last=False)  # `step` counts the evaluation's batches


def _report_batch(connector: Any, step: int | None, is_last: bool) -> None:
    pace = _progress.setdefault(connector, _Progress()).paces[connector.trainer.state.stage]
    if connector.trainer.is_global_zero and pace.is_due(is_last or connector.should_update_logs):
        _report(step, _values(connector))


def _on_train_epoch(connector: Any) -> None:
    if connector.trainer.is_global_zero:
        _report(connector.trainer.global_step, _values(connector))


def _on_evaluated_loader(connector: Any) -> None:
    if connector.trainer.is_global_zero and not connector.trainer.sanity_checking:
        _progress.setdefault(connector, _Progress()).evaluated.update(_values(connector))


def _on_evaluation_end(connector: Any, *_: Any, **__: Any) -> None:
    if progress := _progress.get(connector):
        values, progress.evaluated = progress.evaluated, {}
        _report(connector.trainer.global_step, values)


def _values(connector: Any) -> dict[str, Any]:
    """Returns the present batch's or epoch's values. They are cached, so this waits for no other rank."""
    metrics = connector.metrics
    if connector.trainer.strategy.root_device.type == "xla":  # a read on only one rank may hang all
        return dict(metrics["pbar"])
    monitored = metrics["callback"]  # has `loss` as well as `loss_step` or `loss_epoch`
    plain = [name for name in monitored if not {f"{name}_step", f"{name}_epoch"} & monitored.keys()]
    return {**metrics["pbar"], **{name: monitored[name] for name in plain}, **metrics["log"]}


def _report(step: int | None, values: dict[str, Any]) -> None:
    report(values.pop("step", step), values)  # logging "step" is Lightning's way to choose the axis


def _on_fabric_log(fabric: Any, metrics: Any, step: int | None = None) -> None:
    if fabric.is_global_zero:
        report(step, metrics)


def _on_csv_row(logger: Any, metrics: Any, step: int | None = None) -> None:
    """Reports values that go straight to a `CSVLogger`, as those of `LearningRateMonitor` do."""
    if not are_writers_muted() and own_rank() == 0:
        report(step, metrics, FROM_WRITER)
