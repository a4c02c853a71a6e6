"""Builds a job into a container image, and pushes it from a helper process that an interrupt can end."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from .. import images
from ..backends.base import ProgressFn
from ..bundle.writer import Progress
from ..client.helper_process import HelperProcess, serve
from ..errors import Refused
from ..images import ImageError
from ..runtime.protocol.launch import Launch
from .config import JobConfig
from .export import base_image, for_anywhere, write_runnable
from .plan import Plan


def for_an_image(config: JobConfig) -> JobConfig:
    recipe(config)  # reports mistakes before anything is captured
    return dataclasses.replace(for_anywhere(config), notes=tuple(config.variables.notes))


def recipe(config: JobConfig) -> dict[str, str | None]:
    """Returns the arguments for `publish`. Raises `Refused` for mistakes in the image's flags."""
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


def build(plan: Plan, progress: Progress | None, show: ProgressFn) -> str:
    """Builds and pushes the image, and returns its reference by digest."""
    # The helper starts first, so that it does its imports while the job is packed.
    with plan.store.draft(plan.launch.job_id) as draft, HelperProcess(__name__) as helper:
        write_runnable(plan, draft.paths.bundle, plan.store.blobs, progress)
        arguments = (draft.paths.bundle, plan.store.home / "images", recipe(plan.config))
        on_crash = "The push broke off: {}. Try again."
        return str(helper.call(*arguments, on_crash=on_crash, progress=show, error_type=ImageError))


def main() -> None:
    from ..images.publishing import publish

    def push(bundle: Path, cache: Path, options: dict[str, Any], show: ProgressFn) -> str:
        return publish(
            bundle, Launch.read(bundle / "launch.json").packages, cache=cache, progress=show, **options
        )

    serve(push)
