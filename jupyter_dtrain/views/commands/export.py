"""Implements `export`, which writes the job in a form that runs without jupyter-dtrain."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

from ...errors import Refused
from ...submission.export import export, for_anywhere
from ..output import dry_run
from ..parsing.arguments import Command
from ..parsing.grammar import VERBS
from ..session import Session
from .submit import plan_without_launch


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
    plan = plan_without_launch(session, command, "export", for_anywhere)
    if plan.config.control.dry_run:
        print(dry_run.describe(plan))
        return
    how_to_run = export(plan, folder, form, session.byte_progress("Packing the job"))
    session.screen.progress("")
    for warning in plan.warnings:
        print(warning, file=sys.stderr)
    print(f"Exported {plan.captured.receipt.summary()} to {folder}. To run it:")
    print("  " + how_to_run.format(shlex.quote(str(folder))))
