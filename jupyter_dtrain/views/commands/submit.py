"""Implements `submit`, and the planning that `export` and `build` share with it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable

from ... import capture, context
from ...capture import Program
from ...client.job import Job
from ...client.sweep import Sweep, job_or_sweep
from ...client.sweep_handle import SweepHandle, record_of
from ...errors import Refused
from ...spec.job import PULL_NONE
from ...spec.layers import Layer
from ...submission.config import JobConfig, make_config
from ...submission.plan import Plan, make_plan
from ...submission.programs import program_from, program_of_spec
from ...submission.submit import rehearse_only, submit
from ..output import dry_run
from ..output.screens import show_card
from ..parsing.arguments import Command, plain
from ..parsing.words import Word
from ..session import Session


def run_submit(session: Session, command: Command) -> Job | Sweep | None:
    plan = plan_for(session, command)
    control = plan.config.control
    if session.pulls and isinstance(plan.program, capture.Cell | capture.Call):
        plan = dataclasses.replace(
            plan, round_trip=not control.sweep and PULL_NONE not in plan.config.spec.pull
        )
    progress, show = session.byte_progress("Packing the job"), session.screen.progress
    if control.dry_run:
        with session.showing_progress():
            plan = rehearse_only(plan, progress, show)
        print(dry_run.describe(plan))
        return None

    headless = context.headless()
    waits = control.waits(by_default=not context.shows_background_updates())
    # A headless run never attaches to an identical job, except a detached shell command: it may be a repeat.
    attach = not control.new and not (headless and (waits or context.in_kernel()))
    warn = functools.partial(print, file=sys.stderr)
    with session.showing_progress():
        handle = submit(
            plan, attach=attach, owned=waits and headless, progress=progress, show=show, warn=warn
        )
    if handle.id != plan.launch.job_id:
        print(
            f"Nothing has changed, so this attaches to {handle.title.lower()}. --new launches another.",
            file=sys.stderr,
        )
    if control.as_:
        session.namespace[control.as_] = job_or_sweep(handle, show_card)

    if session.pulls and not isinstance(handle, SweepHandle):  # a sweep has no single result to pull
        session.pulls.expect(handle, plan.captured)
    if waits:
        session.wait(handle)
    elif session.pulls:
        session.show(handle)
    else:
        for note in (*record_of(handle).notes, *record_of(handle).warnings):
            print(note, file=sys.stderr)
        print(handle.id)
    return job_or_sweep(handle, show_card) if session.pulls else None


def plan_for(
    session: Session, command: Command, adapt: Callable[[JobConfig], JobConfig] = lambda config: config
) -> Plan:
    problems, program = command.problems, None
    if command.flags.get("as") and not session.pulls:
        problems.append(
            "--as binds a variable, and a shell has none. With --detach, the job's id is printed."
        )
    try:
        program, arguments = _program(session, command)
    except Refused as error:
        problems += error.problems
        arguments = command.rest
    config = make_config(Layer(command.flags), arguments, session.namespace, problems)
    assert program
    if config.control.as_ in config.spec.pulled:
        raise Refused(f"--as and --pull both bind `{config.control.as_}`. Give --as another name.")
    return make_plan(session.store, program, adapt(config), context.origin(), session.namespace)


def _program(session: Session, command: Command) -> tuple[Program, list[str]]:
    module, words = command.flags.pop("module", None), command.words
    parameters = {
        name: _parse_like_papermill(word) for name, word in command.flags.pop("parameter", {}).items()
    }
    parameters |= {name: str(plain(word)) for name, word in command.flags.pop("raw-parameter", {}).items()}
    if parameters and (command.cell or module):
        raise Refused("-p sets the parameters of a notebook file. Other programs take arguments after --.")
    named = [*(["the cell"] if command.cell else []), *([f"-m {module}"] if module else []), *map(str, words)]
    if len(named) > 1:
        raise Refused(
            f"A job runs one program, but this names {named[0]} and `{named[1]}`. The program's own "
            "arguments go after --, and a value with spaces goes in quotes."
        )
    if command.cell:
        return command.cell, command.rest
    if module:
        return capture.Module(str(module)), command.rest
    if not words:
        if found := program_of_spec(Layer(command.flags), command.rest, parameters, session.namespace):
            return found
        in_cell = ", or write %%dtrain submit on top of a cell" if session.pulls else ""
        raise Refused(f"There is nothing to run. Name a script or -m MODULE{in_cell}.")
    function = session.namespace.get(words[0]) if isinstance(words[0], str) else None
    return program_from(function if callable(function) else words[0], command.rest, parameters)


def _parse_like_papermill(word: Word) -> object:
    if not isinstance(word, str):
        return word.value
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(word)
    return {"True": True, "False": False, "None": None}.get(word, word)
