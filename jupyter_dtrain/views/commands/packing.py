"""Implements `export` and `build`, which pack a job to run without jupyter-dtrain, and launch nothing."""

from __future__ import annotations

import dataclasses
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from ...errors import Refused
from ...submission.build_image import build, for_an_image, recipe
from ...submission.config import JobConfig, for_no_launch
from ...submission.export import export, for_anywhere
from ...submission.plan import Plan
from ..output import dry_run
from ..parsing.arguments import Command
from ..parsing.grammar import VERBS
from ..session import Session
from .submit import plan_for


def run_export(session: Session, command: Command) -> None:
    if not command.words:
        Refused.raise_for(
            [*command.problems, f"Say where to write the job, as in {session.command} export job"]
        )
    folder, form = Path(str(command.words.pop(0))).expanduser(), command.flags.pop("format", "folder")
    try:
        form = VERBS["export"].flags["format"].parse(form)
    except ValueError as error:
        command.problems.append(f"--format {form}: {error}")
    plan = _plan_without_launch(session, command, "export", for_anywhere)
    if plan.config.control.dry_run:
        print(dry_run.describe(plan))
        return
    how_to_run = export(plan, folder, form, session.byte_progress("Packing the job"))
    session.screen.progress("")
    for warning in plan.warnings:
        print(warning, file=sys.stderr)
    print(f"Exported {plan.captured.receipt.summary()} to {folder}. To run it:")
    print("  " + how_to_run.format(shlex.quote(str(folder))))


def run_build(session: Session, command: Command) -> None:
    plan = _plan_without_launch(session, command, "build", for_an_image)
    if plan.config.control.dry_run:
        print(dry_run.describe(dataclasses.replace(plan, request=recipe(plan.config))))
        return

    def show(text: str) -> None:
        session.screen.progress("")
        print(text, file=sys.stderr, flush=True)

    for warning in plan.warnings:
        show(warning)
    print(build(plan, session.byte_progress("Packing the job"), show))


def _plan_without_launch(
    session: Session, command: Command, verb: str, adapt: Callable[[JobConfig], JobConfig]
) -> Plan:
    if command.cell:  # drop the cell's number, or the result would differ each time that the cell is run
        command.cell = dataclasses.replace(command.cell, number=None)
    command.flags["backend"] = "local"  # local accepts any job, so a submit line needs only a new verb
    return plan_for(session, command, lambda config: adapt(for_no_launch(config, verb)))
