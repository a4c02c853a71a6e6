"""Plans and cleans up a local job with --image. Each node gets a `container_runner` process."""

from __future__ import annotations

import json
import os
import subprocess
from contextlib import suppress

from ...errors import Refused
from ..base import AttemptPaths, Check, PlanInput, Request

_REMOVAL_SECONDS = 120


def plan(paths: AttemptPaths, plan_input: PlanInput) -> Request:
    """Returns the request's keys for containers, or none for a job without an image."""
    images = [pool.image for pool in plan_input.pools for _ in range(pool.replicas)]
    dockerfile = plan_input.spec.dockerfile
    if not dockerfile and not any(images):
        return {}
    from ...images import problem_with

    problems = [f"--image {image}: {found}" for image in images if image and (found := problem_with(image))]
    if dockerfile and not os.path.isfile(dockerfile):
        problems.append(f"--dockerfile {dockerfile}: there is no such file. Check the path.")
    local_data = [each.origin for each in plan_input.launch.data.values() if not each.driver]
    mounts = [str(paths.out.parent), *local_data]
    problems += [
        f"{path} can't be mounted in a container, since it has a colon. Rename it, or link to it."
        for path in mounts
        if ":" in path
    ]
    Refused.raise_for(problems)
    return {"images": images, "dockerfile": dockerfile and os.path.abspath(dockerfile), "mounts": mounts}


def diagnose() -> Check:
    from ...images.container_engines import NoEngine, find_engine

    try:
        return Check("containers", f"--image runs under {find_engine().name}")
    except NoEngine as error:  # not reported as a problem, since few jobs need a container engine
        return Check("containers", f"no engine works, so --image is ignored: {error}")


def record_removal(paths: AttemptPaths, node: int, command: list[str]) -> None:
    """Saves a container's removal command before the container is made, in case its runner is killed."""
    (paths.private / f"{node}.container").write_text(json.dumps(command))


def left_behind(paths: AttemptPaths) -> bool:
    return any(paths.private.glob("*.container"))


def remove(paths: AttemptPaths, node: int | str = "*") -> None:
    for record in paths.private.glob(f"{node}.container"):
        with suppress(OSError, ValueError, subprocess.TimeoutExpired):
            subprocess.run(json.loads(record.read_bytes()), capture_output=True, timeout=_REMOVAL_SECONDS)
        record.unlink(missing_ok=True)
