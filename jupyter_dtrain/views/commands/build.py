"""Implements `build`, which pushes the job as a container image."""

from __future__ import annotations

import dataclasses
import sys

from ...submission.build_image import build, for_an_image, recipe
from ..output import dry_run
from ..parsing.arguments import Command
from ..session import Session
from .submit import plan_without_launch


def run_build(session: Session, command: Command) -> None:
    plan = plan_without_launch(session, command, "build", for_an_image)
    if plan.config.control.dry_run:
        print(dry_run.describe(dataclasses.replace(plan, request=recipe(plan.config))))
        return

    def say(text: str) -> None:
        session.screen.progress("")
        print(text, file=sys.stderr, flush=True)

    for warning in plan.warnings:
        say(warning)
    print(build(plan, session.byte_progress("Packing the job"), say))
