"""Bakes a job into an image, and pushes it from a process of its own, which an interrupt can end."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import images
from ..boot import command_for
from ..bundle.writer import Progress
from ..errors import Refused
from ..images import ImageError
from ..runtime.protocol.launch import Launch
from .config import JobConfig
from .export import base_image, for_anywhere, write_runnable
from .plan import Plan


def for_an_image(config: JobConfig) -> JobConfig:
    recipe(config)  # a mistake shows before anything is captured
    return dataclasses.replace(for_anywhere(config), notes=tuple(config.variables.notes))


def recipe(config: JobConfig) -> dict[str, str | None]:
    repository, dockerfile, problems = config.spec.image_repo, config.spec.dockerfile, []
    if not repository:
        problems.append("Say where to push the image, as in --image-repo ghcr.io/team/trainer")
    elif problem := images.problem_with(repository, repository=True):
        problems.append(f"--image-repo {repository}: {problem}")
    if dockerfile and not os.path.isfile(dockerfile):
        problems.append(f"--dockerfile {dockerfile}: there is no such file. Check the path.")
    try:
        base = base_image(config)
    except Refused as error:
        problems.append(str(error))
    Refused.raise_for(problems)
    return {"base": base, "repository": repository, "dockerfile": dockerfile}


def build(plan: Plan, progress: Progress | None, say: Callable[[str], object]) -> str:
    """Returns the image, by digest."""
    command = command_for(__name__)
    outcome: dict[str, Any] = {"error": "The push ended without a word. Try again.", "permanent": False}
    # Started first, so that it does its imports while the job is packed.
    with (
        plan.store.draft(plan.launch.job_id) as draft,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        ) as pusher,
    ):
        assert pusher.stdin and pusher.stdout
        try:
            write_runnable(plan, draft.paths.bundle, plan.store.blobs, progress)
            places = [str(draft.paths.bundle), str(plan.store.home / "images")]
            with pusher.stdin:
                json.dump([*places, recipe(plan.config)], pusher.stdin)
            for message in map(json.loads, pusher.stdout):
                if "say" in message:
                    say(message["say"])
                else:
                    outcome = message
        except BaseException:
            with contextlib.suppress(OSError):
                os.killpg(pusher.pid, signal.SIGTERM)
            raise
    if "error" in outcome:
        raise ImageError(outcome["error"], permanent=outcome["permanent"])
    return str(outcome["image"])


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    try:
        _tell(image=_publish())
    except ImageError as error:
        _tell(error=str(error), permanent=error.permanent)
    except KeyboardInterrupt:
        pass
    os._exit(0)  # without waiting for uploads that are still under way


def _publish() -> str:
    from ..images import publish

    folder, cache, options = json.load(sys.stdin)
    bundle = Path(folder)
    packages = Launch.read(bundle / "launch.json").packages
    return publish(bundle, packages, cache=Path(cache), progress=lambda text: _tell(say=text), **options)


def _tell(**message: object) -> None:
    print(f"{json.dumps(message)}\n", end="", flush=True)  # in one piece, since threads call this
