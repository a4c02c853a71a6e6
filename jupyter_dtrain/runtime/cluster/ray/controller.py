"""Runs the controller as a Ray job. Ray is imported only where needed, since that takes a second."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import tarfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...output.console import ConsolePrinter
from ...protocol.events import origin_of
from ...protocol.launch import CHECKPOINTS, STOP_FILE, Launch
from ...system.processes import in_background
from .. import node_ops
from ..controller import JobController, NodeProvider, Unsatisfiable
from ..status import ARCHIVE
from . import gcs, head

UNSAVED = 75  # the exit code if the output could not be saved to --staging
NO_CHECKPOINT = 66  # the exit code if a checkpoint that was expected on the head is gone

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def main(stop: threading.Event) -> int:
    home = Path.cwd()  # SESSION/runtime_resources/working_dir_files/PACKAGE
    request = json.loads((home / "request.json").read_bytes())
    launch, jobs = Launch.read(home / "launch.json"), home.parents[2] / "logs" / "dtrain"
    folder = Path(request.get("folder") or jobs / request["id"])
    for each in (jobs, folder):
        each.mkdir(exist_ok=True)
    _leave(home)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        env = _take_upload(request, home, folder / ARCHIVE)
        if not _link_checkpoint(request["references"], jobs, folder) and not request["bucket"]:
            shutil.rmtree(folder)
            print("The checkpoint to start from is no longer on the head.", flush=True)
            return NO_CHECKPOINT
        stack.callback(_drop_data, folder / ARCHIVE)
        in_background(lambda: stop.wait() and (folder / STOP_FILE).write_bytes(b""))
        controller = JobController(launch, folder, home, request, env, _Observer(folder))
        controller.add_checkpoint()
        nodes: NodeProvider = _HeadNode(request["_inherited"])
        if launch.attached:
            controller.env |= stack.enter_context(gcs.publish_archive(request["id"], folder / ARCHIVE, env))
        elif request["on_head"] and stack.enter_context(_alone_on_head(jobs)):
            controller.env.setdefault("CUDA_VISIBLE_DEVICES", "")
        else:
            from .nodes import RayNodes

            nodes = RayNodes(request, is_retry=bool(launch.attempt))
        in_background(head.receive_stack_requests, request["id"], folder)
        succeeded = controller.run(nodes)
        head.write_index(folder, final=True)
        if why := controller.finish():
            print(f"\nThe output could not be saved to --staging: {why}", flush=True)
            return UNSAVED
    return 0 if succeeded else 1


def _leave(home: Path) -> None:
    """Leaves the working folder, so that nothing that the job starts uses it, or has Ray download it."""
    os.chdir(home.parent)
    paths = [each for each in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if home.name not in each]
    if any(paths):
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    metadata = json.loads(os.environ[_JOB_CONFIG])["metadata"]
    kept = {key: value for key, value in metadata.items() if not key.startswith("dtrain_")}
    os.environ[_JOB_CONFIG] = json.dumps({"runtime_env": {}, "metadata": kept})
    os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it for a process that has no CPU reserved


def _take_upload(request: dict[str, Any], home: Path, archive: Path) -> dict[str, str]:
    """Assembles the archive from what the follower has sent, and returns the agents' variables."""
    if not request["parts"]:
        shutil.move(str(home / ARCHIVE), archive)
    variables = json.loads(gcs.take_package(request["variables"])) if request["variables"] else {}
    with open(archive, "ab") as file:
        file.writelines(map(gcs.take_package, request["parts"]))
    return dict(variables)


def _link_checkpoint(references: dict[str, str], jobs: Path, folder: Path) -> bool:
    """Links the referenced files from an earlier job's folder. Returns whether all were there."""
    for name, key in references.items():
        _, job_id, _, path = key.split("/", 3)  # jobs/<id>/out/<path>
        (folder / "bundle" / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            os.link(jobs / job_id / path, folder / "bundle" / name)
    return all((folder / "bundle" / name).exists() for name in references)


def _drop_data(archive: Path) -> None:
    """Removes data/ from the archive, which stays on the head only for a machine that adopts the job."""
    with tarfile.open(archive) as old:
        if len(kept := [each for each in old if not each.name.startswith("data/")]) < len(old.getmembers()):
            with tarfile.open(archive.with_suffix(".draft"), "w") as new:
                for each in kept:
                    new.addfile(each, old.extractfile(each))
            archive.with_suffix(".draft").replace(archive)


@contextlib.contextmanager
def _alone_on_head(jobs: Path) -> Iterator[bool]:
    """Yields whether this job may run on the head unreserved. Only one may, so a sweep's trials spread."""
    descriptor = os.open(jobs, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        alone = True
    except OSError:
        alone = False
    yield alone
    os.close(descriptor)


class _HeadNode:
    """A `NodeProvider` that runs a job's one node on the controller's own machine."""

    def __init__(self, inherited: list[str]) -> None:
        self._inherited = inherited

    def reserve(self) -> str:
        if missing := [name for name in self._inherited if name not in os.environ]:
            raise Unsatisfiable(f"the cluster's head has no variable {', '.join(missing)}\nCheck --secret.")
        return ""

    def host(self, node: int) -> str:
        return "127.0.0.1"

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        return getattr(node_ops, function)(*arguments)


class _Observer:
    """Prints events for the job's log on the dashboard, and indexes the files that have arrived."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._printers: dict[int, ConsolePrinter] = {}
        self._has_unindexed = False  # such files wait for the next events, since an index lists all files

    def __call__(self, name: str) -> None:
        if name.startswith("events/"):
            node = origin_of(name.split("/")[1])["node"]
            printer = self._printers.setdefault(node, ConsolePrinter(node))
            for line in (self._folder / name).read_bytes().splitlines():
                printer(json.loads(line))
        is_commit = name.startswith(f"{CHECKPOINTS}/") and name.endswith(".json")
        if name.startswith(("results/", "artifacts/")):
            self._has_unindexed = True
        elif is_commit or self._has_unindexed:
            self._has_unindexed = False
            head.write_index(self._folder)  # so the files can be fetched even if this process is killed
