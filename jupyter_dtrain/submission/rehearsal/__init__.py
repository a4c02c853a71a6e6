"""Implements `--rehearse`: runs the job's own bundle here for a few steps, before anything is launched."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ... import context
from ...backends.base import PlanNotes, ProgressFn
from ...errors import Interrupted, Refused
from ...spec import values
from ..plan import Plan
from . import report
from .sandbox import Sandbox
from .scale_down import DATA_VARIABLE, CannotRehearse, scale_job
from .watch import run

Value = TypeVar("Value")


def rehearse(plan: Plan, bundle: Path, show: ProgressFn) -> PlanNotes:
    """Returns the notes and warnings for the job's card. Raises `Refused` if the job's code has failed."""
    seconds = _limit(report.TIME_VARIABLE, values.positive_duration, "90s")
    most_data = _limit(DATA_VARIABLE, values.size, "1G")
    show("Rehearsing")
    try:
        with context.interrupts_raised_at_once(), Sandbox() as sandbox:
            scaled = scale_job(plan, sandbox, most_data)
            outcome = run(scaled, bundle, sandbox, seconds, show)
    except (CannotRehearse, OSError) as error:
        return report.unchecked(f"the whole job, which can't run here: {error}")
    except KeyboardInterrupt:
        raise Interrupted("The rehearsal was stopped, and nothing was launched.") from None
    return report.summarize(plan, scaled, outcome)


def _limit(name: str, parse: Callable[[str], Value], default: str) -> Value:
    try:
        return parse(os.environ.get(name) or default)
    except ValueError as error:
        raise Refused(f"{name}={os.environ[name]}: {error}") from None
