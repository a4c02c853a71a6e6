"""Reports what a rehearsal has shown: a failure, or what was checked and what was not."""

from __future__ import annotations

import os
import re

from ...backends.base import PlanNotes
from ...errors import Refused
from ...escapes import uncoloured
from ...runtime.protocol.events import Event, hint_for, source_of
from ...runtime.protocol.launch import ENGINES
from ...snapshot import Failure
from ...wording import counted
from ..plan import Plan
from .limitations import limitations_of
from .scale_down import ScaledJob
from .watch import ENOUGH_STEPS, RehearsalOutcome

TIME_VARIABLE = "DTRAIN_REHEARSAL_LIMIT"
_LINES_SHOWN = 10
_TYPO = re.compile(r"(Name|UnboundLocal|Syntax|Indentation|Tab)Error\b")  # a real error on any machine
_VAGUE = re.compile(r"(Assertion|ZeroDivision|Index)Error\b")  # only the source line shows their cause
_SOURCE_LINE = re.compile(r"^    (?![ ~^]*$)(.*)", re.MULTILINE)
_MISSING_VARIABLE = re.compile(r"KeyError: '(\w+)'")


def unchecked(*things: str) -> PlanNotes:
    return PlanNotes(warnings=tuple(f"Unchecked by the rehearsal: {each.rstrip('.')}." for each in things))


def summarize(plan: Plan, scaled: ScaledJob, outcome: RehearsalOutcome) -> PlanNotes:
    """Returns the rehearsal's findings. Raises `Refused` for a failure that the nodes would have too."""
    limitations = limitations_of(plan, scaled)
    certain = [each.what for each in limitations if each.certain]
    if cause := outcome.cause:
        if cause.get("rank") is None:  # no code of the user's has failed
            return unchecked(f"the whole job, which can't run here: {cause['summary']}", *certain)
        evidence = _evidence(cause, outcome)
        explanation = next((each.what for each in limitations if each.explains(evidence)), None)
        if not explanation:
            raise Refused(f"The rehearsal failed, so nothing was launched: {_failure(cause, outcome)}")
        stop = cause["summary"].replace(" failed", " stopped", 1)
        return unchecked(
            f"{explanation}. That may be why {stop}", *(each for each in certain if each != explanation)
        )
    if not (outcome.complete or outcome.progressed):
        return unchecked(_out_of_time(outcome), *certain)
    reached = "ran to its end" if outcome.complete else f"made {ENOUGH_STEPS} steps"
    note = f"Rehearsed {_size(plan, scaled)}: it {reached} in {outcome.seconds:.1f} s, with no error."
    asked = plan.captured.manifest["pull"]
    problems = (f"In the rehearsal: {why}" for name, why in outcome.problems.items() if name in asked)
    return PlanNotes((note,), (*unchecked(*certain).warnings, *problems))


def _size(plan: Plan, scaled: ScaledJob) -> str:
    if plan.launch.framework in ENGINES:
        return f"on a small {plan.launch.framework.title()} cluster"
    here, real = scaled.launch.world_size, plan.launch.world_size
    noun = "node" if plan.launch.spawns_ranks else "rank"
    return f"on {here} of {counted(real, noun)}" if here < real else f"on {counted(here, noun)}"


def _out_of_time(outcome: RehearsalOutcome) -> str:
    who = " and ".join(outcome.lagging_ranks)
    lack = f"{who} made fewer than {ENOUGH_STEPS} steps" if who else "it showed no progress"
    return (
        f"whether the job trains, since {lack} in {outcome.seconds:.0f} s, though it raised no error. "
        f"{TIME_VARIABLE} gives it longer"
    )


def _error_of(cause: Event) -> str:
    """Returns the error without its location, whose file name (`gpu.py`) could match a limitation."""
    return str(cause["summary"].partition(": ")[2] or cause["summary"].partition(" in ")[0])


def _evidence(cause: Event, outcome: RehearsalOutcome) -> str:
    """Returns the messages of the error and its causes. Code is left out: `modle.cuda()` fails anywhere."""
    error, traceback = _error_of(cause), uncoloured(cause.get("traceback", ""))
    if _TYPO.match(error):
        return ""
    lines = [error, *(line for line in traceback.splitlines() if re.match(r"[\w.()]+: |\w.*[^:]$", line))]
    if _VAGUE.match(error):
        lines += _SOURCE_LINE.findall(traceback)[-1:]
    if not traceback or re.match(r"SystemExit|.*(CalledProcess|ProcessExited)", error):
        lines += _last_lines(cause, outcome)
    return "\n".join(lines)


def _last_lines(cause: Event, outcome: RehearsalOutcome) -> list[str]:
    own = [uncoloured(line.text) for line in outcome.tail.lines() if line.source == source_of(cause)]
    return own[-_LINES_SHOWN:]


def _failure(cause: Event, outcome: RehearsalOutcome) -> Failure:
    """Describes the failure with the rank's last lines, since a rehearsal leaves no log to look up."""
    hint = "" if "dtrain logs" in cause.get("hint", "") else hint_for(cause, outcome.finished.values())
    variable = _MISSING_VARIABLE.match(_error_of(cause))
    if variable and variable[1] in os.environ:
        hint = f"{variable[1]} is set here, but not in the job. Pass it with --env or --secret."
    lines = _last_lines(cause, outcome)
    printed = "\n  ".join([f"The last that {source_of(cause)} printed:", *lines]) if lines else ""
    return Failure(cause["summary"], "\n\n".join(filter(None, [cause.get("traceback"), printed])), hint)
