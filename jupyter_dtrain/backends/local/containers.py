"""The backend's side of --image. Each node gets a keeper: a process that runs its agent in a container."""

from __future__ import annotations

import json
import os
import subprocess
from contextlib import suppress

from ...boot import command_for
from ...errors import Refused
from ..base import AttemptPaths, Check, PlanInput, Request

_REMOVAL_SECONDS = 120


def plan(paths: AttemptPaths, plan_input: PlanInput) -> Request:
    """What the request gains: nothing for a job without an image."""
    images = [pool.image for pool in plan_input.pools for _ in range(pool.replicas)]
    dockerfile = plan_input.spec.dockerfile
    if not dockerfile and not any(images):
        return {}
    from ...images import problem_with

    problems = [f"--image {image}: {found}" for image in images if image and (found := problem_with(image))]
    if dockerfile and not os.path.isfile(dockerfile):
        problems.append(f"--dockerfile {dockerfile}: there is no such file. Check the path.")
    mounts = [
        str(paths.out.parent),
        *(each.origin for each in plan_input.launch.data.values() if not each.driver),
    ]
    problems += [
        f"{path} can't be mounted in a container, since it has a colon. Rename it, or link to it."
        for path in mounts
        if ":" in path
    ]
    Refused.raise_for(problems)
    return {"images": images, "dockerfile": dockerfile and os.path.abspath(dockerfile), "mounts": mounts}


def keepers(paths: AttemptPaths, request: Request) -> list[list[str]]:
    """The command of each node's."""
    (paths.private / "job.json").write_text(
        json.dumps({"site": vars(paths), "request": request}, default=str)
    )
    return [
        command_for(f"{__package__}.container_runner", paths.private / str(node))
        for node in range(len(request["images"]))
    ]


def diagnose() -> Check:
    from ...images.engines import NoEngine, find_engine

    try:
        return Check("containers", f"--image runs under {find_engine().name}")
    except NoEngine as faults:  # no fix, since few jobs need one
        return Check("containers", f"no engine works, so --image is ignored: {faults}")


def note_removal(paths: AttemptPaths, node: int, command: list[str]) -> None:
    """Kept on disk before the container is made, so that it goes even if its keeper is killed."""
    (paths.private / f"{node}.container").write_text(json.dumps(command))


def left_behind(paths: AttemptPaths) -> bool:
    return any(paths.private.glob("*.container"))


def remove(paths: AttemptPaths, node: int | str = "*") -> None:
    for note in paths.private.glob(f"{node}.container"):
        with suppress(OSError, ValueError, subprocess.TimeoutExpired):
            subprocess.run(json.loads(note.read_bytes()), capture_output=True, timeout=_REMOVAL_SECONDS)
        note.unlink(missing_ok=True)
