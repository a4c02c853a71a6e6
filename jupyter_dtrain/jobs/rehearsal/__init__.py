"""`--rehearse`: the very bundle runs here for a few steps, before anything is launched."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ...backends.base import Remarks
from ...errors import Interrupted
from .. import surroundings
from ..plan import Plan
from . import verdict
from .performance import perform
from .settings import Settings
from .stage import Unstageable, set_stage
from .theatre import Theatre


def rehearse(plan: Plan, bundle: Path, say: Callable[[str], object]) -> Remarks:
    """What the job's card says of it. Raises if it has failed. `say` shows a line of progress."""
    settings = Settings.read()
    say("Rehearsing")
    try:
        with surroundings.interrupts_raised_at_once(), Theatre() as theatre:
            stage = set_stage(plan, theatre, settings.most_data)
            outcome = perform(stage, bundle, theatre, settings.seconds, say)
    except (Unstageable, OSError) as error:
        return verdict.unchecked(f"the whole job, which can't run here: {error}")
    except KeyboardInterrupt:
        raise Interrupted("The rehearsal was stopped, and nothing was launched.") from None
    return verdict.judge(plan, stage, outcome)
