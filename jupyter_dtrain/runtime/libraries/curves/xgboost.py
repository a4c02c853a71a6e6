"""Reports XGBoost's evaluations at each round, under the names that it prints, such as `train-rmse`."""

from __future__ import annotations

import sys
from typing import Any

from ..wrapping import listen
from .reporting import report


def adapt(callback: Any) -> None:
    listen(callback.CallbackContainer, "after_iteration", after=_after_round)


def _after_round(container: Any, model: Any, epoch: int, *_: Any, **__: Any) -> None:
    collective = sys.modules.get("xgboost.collective")
    if collective and collective.get_rank():  # the workers of one training all have the same scores
        return
    values = {
        f"{data}-{metric}": scores[-1][0] if container.is_cv else scores[-1]  # `cv` has (mean, deviation)
        for data, metrics in container.history.items()
        for metric, scores in metrics.items()
    }
    report(epoch, values)
