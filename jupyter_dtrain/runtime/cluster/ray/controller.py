"""The steward as a Ray job. Ray takes a second to import, so that is done only where it is needed."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...output.console import ConsolePrinter
from ...protocol.launch import Launch
from ...system.processes import in_background
from .. import node_ops
from ..controller import JobController, NodeProvider, Unsatisfiable
from . import gcs
from .entrypoint import UNSAVED
from .stack_requests import Asks

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def main(stop: threading.Event) -> int:
    home = Path.cwd()  # SESSION/runtime_resources/working_dir_files/PACKAGE
    order = json.loads((home / "order.json").read_bytes())
    launch, depots = Launch.read(home / "launch.json"), home.parents[2] / "logs" / "dtrain"
    depot = Path(order.get("depot") or depots / order["id"])
    for folder in (depots, depot):
        folder.mkdir(exist_ok=True)
    _leave(home)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        luggage, env = depot / "luggage", _collect(order, home, depot / "luggage")
        stack.callback(os.truncate, luggage, order["kept"])
        courier = None
        if order["courier"]:
            from ..spool_uploader import SpoolUploader

            courier = SpoolUploader(home, depot, order["courier"], env)
        asks = Asks(order["id"])
        crew: NodeProvider = _Here(stop, asks, order["_inherited"])
        if launch.attached:
            env = {**env, **stack.enter_context(gcs.offering(order["id"], luggage, env))}
        elif order["on_head"] and stack.enter_context(_alone_on_head(depots)):
            env = {"CUDA_VISIBLE_DEVICES": "", **env}
        else:
            from .nodes import RayNodes

            crew = RayNodes(order, stop, asks, is_retry=bool(launch.attempt))
        in_background(asks.listen)
        succeeded = JobController(launch, luggage, depot, _Echoing(crew), env).run()
        if courier and (why := courier.finish()):
            print(f"\nThe output could not be saved to --staging: {why}", flush=True)
            return UNSAVED
    return 0 if succeeded else 1


def _leave(home: Path) -> None:
    """Nothing that the job starts should take our working folder for its own, or have it downloaded."""
    os.chdir(home.parent)
    paths = [each for each in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if home.name not in each]
    if any(paths):
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    metadata = json.loads(os.environ[_JOB_CONFIG])["metadata"]
    kept = {key: value for key, value in metadata.items() if not key.startswith("dtrain_")}
    os.environ[_JOB_CONFIG] = json.dumps({"runtime_env": {}, "metadata": kept})
    os.environ.pop("OMP_NUM_THREADS", None)  # Ray's, for a process that has no CPU reserved


def _collect(order: dict[str, Any], home: Path, luggage: Path) -> dict[str, str]:
    """Puts the luggage in its place, and returns the agents' variables."""
    if not order["parts"]:
        shutil.move(str(home / "luggage"), luggage)
    if not (order["parts"] or order["variables"]):
        return {}
    variables = json.loads(gcs.take_package(order["variables"])) if order["variables"] else {}
    with open(luggage, "ab") as file:
        file.writelines(map(gcs.take_package, order["parts"]))
    return dict(variables)


@contextlib.contextmanager
def _alone_on_head(depots: Path) -> Iterator[bool]:
    """One job at a time runs there unreserved. The others are placed by Ray, so that a sweep spreads out."""
    descriptor = os.open(depots, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        alone = True
    except OSError:
        alone = False
    yield alone
    os.close(descriptor)


class _Here:
    """A crew of the steward's own machine."""

    def __init__(self, stop: threading.Event, asks: Asks, inherited: list[str]) -> None:
        self.told_to_stop, self.last_ask, self._inherited = stop.is_set, asks.latest, inherited

    def reserve(self) -> str:
        if lacking := [name for name in self._inherited if name not in os.environ]:
            raise Unsatisfiable(f"the cluster's head has no variable {', '.join(lacking)}\nCheck --secret.")
        return ""

    def host(self, node: int) -> str:
        return "127.0.0.1"

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        return getattr(node_ops, function)(*arguments)


class _Echoing:
    """A crew whose reports are printed too, for whoever reads the job's log on Ray's dashboard."""

    def __init__(self, crew: NodeProvider) -> None:
        self._crew = crew
        self.reserve, self.host = crew.reserve, crew.host
        self.told_to_stop, self.last_ask = crew.told_to_stop, crew.last_ask
        self._echoes: dict[int, ConsolePrinter] = {}

    def call(self, node: int, function: str, *arguments: Any) -> Any:
        answer = self._crew.call(node, function, *arguments)
        for path, _, _, data in answer[0] if function == "report" else ():
            for line in data.splitlines() if path.startswith("events/") else ():
                self._echoes.setdefault(node, ConsolePrinter(node))(json.loads(line))
        return answer
