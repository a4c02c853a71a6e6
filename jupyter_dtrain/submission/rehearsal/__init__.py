"""`--rehearse`: the very bundle runs here for a few steps, before anything is launched."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ... import context
from ...backends.base import PlanNotes
from ...errors import Interrupted
from ..plan import Plan
from . import report
from .limits import RehearsalLimits
from .sandbox import Sandbox
from .scale_down import CannotRehearse, set_stage
from .watch import perform


def rehearse(plan: Plan, bundle: Path, say: Callable[[str], object]) -> PlanNotes:
    """What the job's card says of it. Raises if it has failed. `say` shows a line of progress."""
    settings = RehearsalLimits.read()
    say("Rehearsing")
    try:
        with context.interrupts_raised_at_once(), Sandbox() as theatre:
            stage = set_stage(plan, theatre, settings.most_data)
            outcome = perform(stage, bundle, theatre, settings.seconds, say)
    except (CannotRehearse, OSError) as error:
        return report.unchecked(f"the whole job, which can't run here: {error}")
    except KeyboardInterrupt:
        raise Interrupted("The rehearsal was stopped, and nothing was launched.") from None
    return report.judge(plan, stage, outcome)
