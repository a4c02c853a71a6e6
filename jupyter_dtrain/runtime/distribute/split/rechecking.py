"""Decides what follows when a kind of call that has been split fails one of its regular checks."""

from __future__ import annotations

from collections.abc import Callable

from ....errors import DTrainError
from ..group import world
from . import checking, recomputation
from .comparison import GRADIENT_DEPENDS, KEEPS_A_RECORD
from .models import Call
from .plans import Plan
from .trials import DEPENDS_ON_OTHER_ROWS

_OTHER_CHOICES = 2  # of rows
_UNWATCHED = DEPENDS_ON_OTHER_ROWS, GRADIENT_DEPENDS, KEEPS_A_RECORD  # a split call shows other faults


def confirmed(
    call: Call, plan: Plan, reason: str, find_plan: Callable[[int], Plan | str], calls: range
) -> Plan | str:
    """Returns a plan to go on with, or a reason to run whole. Raises if `calls` may have been wrong.

    The check's `reason` may come from rounding or from a lack of memory, so it must hold for other rows too.
    """
    with recomputation.turned_off():
        own = checking.evidence_against(plan, call, world().size)
    evidence = max(world().exchange(f"checks `{call.model.name}` again", own))
    if evidence is checking.Evidence.ONLY_THIS_CALL:
        return reason
    found: Plan | str = reason
    for attempt in range(_OTHER_CHOICES + 1):
        found = find_plan(calls.stop + attempt) if attempt else found
        if isinstance(found, Plan):
            return found
        if evidence is checking.Evidence.NONE or checking.is_inconclusive(found):
            return plan
        if found not in _UNWATCHED:
            return found
    raise DTrainError(
        f"`{call.model.name}` has been split among the ranks, but can no longer be: {reason}. That began "
        f"between calls {calls.start} and {calls.stop} of the job's models, so the steps since then may be "
        "wrong. Submit with one rank (--nodes 1 --procs 1), or distribute it by hand."
    )
