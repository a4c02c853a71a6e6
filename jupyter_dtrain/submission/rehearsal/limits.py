"""The limits of a rehearsal, which are variables of the kernel."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from ...errors import Refused
from ...spec import values

TIME_VARIABLE = "DTRAIN_REHEARSAL_LIMIT"
DATA_VARIABLE = "DTRAIN_REHEARSAL_DATA"

Value = TypeVar("Value")


@dataclass(frozen=True)
class RehearsalLimits:
    seconds: float
    most_data: int  # bytes of local --data that are copied

    @classmethod
    def read(cls) -> Self:
        return cls(
            seconds=_setting(TIME_VARIABLE, values.positive_duration, "90s"),
            most_data=_setting(DATA_VARIABLE, values.size, "1G"),
        )


def _setting(name: str, parse: Callable[[str], Value], default: str) -> Value:
    try:
        return parse(os.environ.get(name) or default)
    except ValueError as error:
        raise Refused(f"{name}={os.environ[name]}: {error}") from None
