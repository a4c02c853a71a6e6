"""The verb `export`."""

from __future__ import annotations

import dataclasses
import shlex
import sys
from pathlib import Path

from ...errors import Refused
from ...submission.config import for_no_launch
from ...submission.export import export, for_anywhere
from ..dispatch import Command
from ..output import dry_run
from ..parsing.grammar import VERBS
from ..session import Session
from .submit import plan_for, reporter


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
    if command.cell:  # or the export would differ each time that the cell is run
        command.cell = dataclasses.replace(command.cell, number=None)
    # Any job may be exported, just as any may run here. So a submit becomes an export by changing its verb.
    command.flags["backend"] = "local"
    plan = plan_for(session, command, adapt=lambda config: for_anywhere(for_no_launch(config, "export")))
    if plan.config.control.dry_run:
        print(dry_run.describe(plan))
        return
    how_to_run = export(plan, folder, form, reporter(session.screen))
    session.screen.progress("")
    for warning in plan.warnings:
        print(warning, file=sys.stderr)
    print(f"Exported {plan.captured.receipt.summary()} to {folder}. To run it:")
    print("  " + how_to_run.format(shlex.quote(str(folder))))
