"""The verb `build`."""

from __future__ import annotations

import dataclasses
import sys

from ...submission.build_image import build, for_an_image, recipe
from ...submission.config import for_no_launch
from ..dispatch import Command
from ..output import dry_run
from ..session import Session
from .submit import plan_for, reporter


def run_build(session: Session, command: Command) -> None:
    if command.cell:  # or the image would differ each time that the cell is run
        command.cell = dataclasses.replace(command.cell, number=None)
    command.flags["backend"] = "local"  # which takes any job, so a submit becomes a build by its verb alone
    plan = plan_for(session, command, adapt=lambda config: for_an_image(for_no_launch(config, "build")))
    if plan.config.control.dry_run:
        print(dry_run.describe(dataclasses.replace(plan, request=recipe(plan.config))))
        return

    def say(text: str) -> None:
        session.screen.progress("")
        print(text, file=sys.stderr, flush=True)

    for warning in plan.warnings:
        say(warning)
    print(build(plan, reporter(session.screen), say))
