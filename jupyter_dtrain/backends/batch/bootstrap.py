"""Runs first on every node: fetches the bundle from mounted staging, and starts the agent.

It is sent as text, and runs before any bundle is there. So it needs only Python 3.9's standard library and
`encryption`. A module with a subclass may import only from this one. The command line must stay compatible,
since a job's later attempts were planned by the release that submitted it.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .encryption import decrypt

SECRETS_KEY = "DTRAIN_KEY"  # the variable with the key to the secrets in staging
FAULT_FILE = "fault"  # holds a `NodeFault` in the job's staging folder, for a platform that keeps no log
RESTARTED = "the platform restarted node"  # starts the one fault that --retries applies to

_FAULT_PREFIX = "dtrain: "  # starts the line that explains why a node started no agent
# A platform sets these variables by machine, which would mislead a library that expects them by process.
_MISLEADING = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TF_CONFIG")
_SECONDS_FOR_CANCEL = 60
_SCRIPT = """\
import sys, types

for name, source in {sources!r}.items():
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = __file__, name.rpartition(".")[0]
    exec(compile(source, name, "exec"), vars(module))
sys.exit(module.{name}({index!r}, {leader!r}).main())
"""


class NodeFault(Exception):
    """Raised when a node can't start its agent. The first sentence is the cause, and the rest is advice."""


class Bootstrap:
    """Starts a node's agent. Subclass it for a platform whose nodes need extra steps.

    `index` is the node's number and `leader` is node 0's HOST:PORT, each as a template of the node's
    environment variables, such as "{NODE_RANK}". `{port}` stands for the argument --port.
    """

    store_prefix = ""  # comes before the name of a --store in the origins of data

    def __init__(self, index: str = "", leader: str = "") -> None:
        self._index, self._leader = index, leader
        self.args = argparse.Namespace()

    def as_script(self) -> bytes:
        """Returns the text of `start.py`, which embeds this bootstrap's modules unchanged and runs `main`."""
        modules = [sys.modules[name] for name in (decrypt.__module__, __name__, type(self).__module__)]
        sources = {each.__name__: Path(str(each.__file__)).read_text(encoding="utf-8") for each in modules}
        name = type(self).__name__
        return _SCRIPT.format(sources=sources, name=name, index=self._index, leader=self._leader).encode()

    # What a subclass may override

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Declares further arguments, which then are in `self.args`."""

    def prepare_machine(self) -> None:
        """Prepares the node, before anything is read from staging or written to the node's disk."""

    def locate(self, nodes: list[dict[str, Any]]) -> tuple[int, str]:
        """Returns this node's index among the launch file's `nodes`, and node 0's HOST:PORT."""
        values = {**os.environ, "port": self.args.port}
        try:
            return int(self._index.format_map(values)), self._leader.format_map(values)
        except KeyError as error:
            raise NodeFault(
                f"the platform did not set {error.args[0]} on a node. Check the backend."
            ) from None

    def mounted(self, origin: str) -> str:
        """Returns where this node sees the origin of some data."""
        for name, mount in self.args.store:
            if f"{origin}/".startswith(f"{self.store_prefix}{name}/"):
                return str(mount + origin.removeprefix(self.store_prefix + name))
        return origin

    def environment(self) -> dict[str, str]:
        """Returns the agent's variables, to which the secrets from staging are then added."""
        return {name: value for name, value in os.environ.items() if name not in (*_MISLEADING, SECRETS_KEY)}

    def setup_commands(self) -> list[str]:
        """Returns shell commands to run before those of --setup."""
        return []

    # The same on every platform

    def main(self) -> int:
        parser = argparse.ArgumentParser()
        parser.add_argument("--job", type=Path, required=True, help="the job's folder in mounted staging")
        parser.add_argument("--every", required=True, help="seconds between two writes of events")
        parser.add_argument("--sync-every", help="seconds between two writes of files; default: at the end")
        parser.add_argument("--sync-to", help="a second place for the files")
        parser.add_argument("--bundle", type=Path, help="where the image has the bundle")
        parser.add_argument("--store", nargs=2, action="append", default=[], help="its name, and its mount")
        parser.add_argument("--port", type=int, help="where node 0 listens")
        self.add_arguments(parser)
        job = parser.parse_args(namespace=self.args).job
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # process 1 would otherwise ignore it
        try:
            self.prepare_machine()
            with tempfile.TemporaryDirectory(prefix="dtrain-") as scratch:
                status, cancelled = self._run(job, Path(scratch))
        except Exception as error:
            _remove_secrets(job)  # the error ends the job, so no node needs the secrets again
            if not isinstance(error, NodeFault):
                raise
            with contextlib.suppress(OSError):
                (job / FAULT_FILE).write_text(f"{_FAULT_PREFIX}{error}", encoding="utf-8")
            sys.exit(f"{_FAULT_PREFIX}{error}")
        if status and cancelled:
            time.sleep(_SECONDS_FOR_CANCEL)  # so that the platform's console says "cancelled", not "failed"
        return status if status >= 0 else 128 - status

    def _run(self, job: Path, scratch: Path) -> tuple[int, bool]:
        """Returns the agent's exit status, and whether it was asked to stop."""
        try:
            launch = json.loads((job / "launch.json").read_bytes())
            node, leader = self.locate(launch["nodes"]) if len(launch["nodes"]) > 1 else (0, "")
            if (earlier := _final_status(job, node)) != 0 and _needs_new_attempt(job, launch, node):
                raise NodeFault(f"{RESTARTED} {node}. That takes a new attempt: see --retries.")
            if earlier is not None or (secrets := _read_secrets(job)) is None:
                return 1 if earlier is None else earlier, False
            bundle = self._fetch_job(job, launch, scratch)
            env = {**self.environment(), **secrets}
        except OSError as error:
            raise NodeFault(f"a node could not use staging: {error}") from None
        options = {
            "--launch": scratch / "launch.json",
            "--out": scratch / "out",
            "--folder": scratch / "node",
            "--mirror": job / "out",
            "--every": self.args.every,
            "--sync-every": self.args.sync_every,
            "--sync-to": self.args.sync_to and self.mounted(self.args.sync_to),
            "--node": str(node),
            "--leader": leader,
        }
        words = [str(word) for pair in options.items() if pair[1] for word in pair]
        status = _run_agent([sys.executable, str(bundle / "lib"), "agent", *words, "--echo"], env)
        cancelled = os.path.exists(job / "out" / "stop")
        if cancelled or _final_status(job, node) is not None or _needs_new_attempt(job, launch, node):
            _remove_secrets(job)  # in other cases a restart of this node may still need the secrets
        return status, cancelled

    def _fetch_job(self, job: Path, launch: dict[str, Any], scratch: Path) -> Path:
        """Writes this node's launch file, with data at its paths here. Returns the folder of the bundle."""
        shared = job.parent.parent
        uses = json.loads((shared / "uses" / job.name).read_bytes())
        blobs = {name: shared / key for name, key in uses["blobs"].items()}
        bundle: Path = self.args.bundle or _fetch_bundle(job, blobs, scratch / "bundle")
        for path, source in launch["data"].items():
            uploaded = uses["data"].get(source["origin"])
            source["origin"] = str(shared / uploaded) if uploaded else self.mounted(source["origin"])
            _check_source(path, source)
        launch["setup"] = [*self.setup_commands(), *launch["setup"]]
        (scratch / "launch.json").write_text(json.dumps(launch))
        return bundle


def fault_in(log: Iterable[str]) -> str | None:
    """Returns the last `NodeFault` in a node's log, with its advice on a second line."""
    faults = [line for text in log for line in text.splitlines() if line.startswith(_FAULT_PREFIX)]
    if not faults:
        return None
    cause, _, advice = faults[-1].removeprefix(_FAULT_PREFIX).partition(". ")
    return f"{cause}\n{advice or 'Check that the account that the job runs as may use the bucket.'}"


def make_shared_folder(path: str, tries: int = 45) -> None:
    """Makes a folder in a mount, with retries: a mount may hide another node's new folder for a minute."""
    try:
        os.makedirs(path, exist_ok=True)
    except (FileExistsError, FileNotFoundError):
        if tries == 1:
            raise
        time.sleep(2)
        make_shared_folder(path, tries - 1)


def _secrets_file(job: Path) -> Path:
    return job.parent.parent / "secrets" / job.name


def _read_secrets(job: Path) -> dict[str, str] | None:
    """Returns the job's secrets, or None if they are gone: raising would hide why the job ended."""
    try:
        values = decrypt(_secrets_file(job).read_bytes(), os.environ.get(SECRETS_KEY, ""))
    except FileNotFoundError:
        print("The job has ended already, and its secrets are gone from staging.", file=sys.stderr)
        return None
    except ValueError:
        raise NodeFault(
            f"the job's {SECRETS_KEY} does not fit its secrets in staging. Submit it again."
        ) from None
    return {name: os.fsdecode(value.encode(errors="surrogateescape")) for name, value in values.items()}


def _remove_secrets(job: Path) -> None:
    with contextlib.suppress(OSError):  # another node has removed the file, or the follower will
        _secrets_file(job).unlink()


def _check_source(path: str, source: dict[str, Any]) -> None:
    """Raises `NodeFault` if the data is missing. The submitting machine may not have been allowed to look."""
    origin = source["origin"]
    if source["copied"]:
        if os.path.isdir(origin) and not any(files for _, _, files in os.walk(origin)):
            raise NodeFault(f"there is nothing at {origin} for {path}. Check --data.")
    elif not os.path.exists(origin):
        advice = "Check --mount, and that the account that the job runs as may use it."
        if not source.get("is_output"):
            raise NodeFault(f"there is nothing at {origin} for {path}. {advice}")
        try:
            make_shared_folder(origin)
        except OSError as error:
            cause = f"no folder can be made at {origin} for {path}: {error.strerror}"
            raise NodeFault(f"{cause}. {advice}") from None


def _final_status(job: Path, node: int) -> int | None:
    """Returns the exit status of the node's agent, if it has ended for good."""
    with contextlib.suppress(OSError, ValueError):
        return int((job / "out" / "ended" / str(node)).read_bytes())
    return None


def _needs_new_attempt(job: Path, launch: dict[str, Any], node: int) -> bool:
    """Tells whether the node has run before and must not restart. Some platforms restart nodes regardless.

    Only a lone node without --retries may restart: any other would lack its peers or a later checkpoint.
    """
    may_start_again = len(launch["nodes"]) == 1 and not launch.get("retries")
    return not may_start_again and any((job / "out" / "streams").glob(f"{launch['attempt']}-{node}-*"))


def _fetch_bundle(job: Path, blobs: dict[str, Path], bundle: Path) -> Path:
    installed = Path(__file__).parent
    if (installed / "manifest.json").exists():  # the platform has installed the bundle as a package
        shutil.copytree(installed, bundle, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        safely: Any = {"filter": "data"} if sys.version_info >= (3, 12) else {}
        shutil.unpack_archive(job / "bundle.tar.gz", bundle, **safely)

    def fetch(name: str, blob: Path) -> None:
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(blob, bundle / name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, blobs, blobs.values()))
    return bundle


def _run_agent(command: list[str], env: dict[str, str]) -> int:
    """Runs the agent, and passes the platform's SIGTERM on to it so that the ranks can save."""
    agent = subprocess.Popen(command, env=env)
    earlier_handler = signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
    status = agent.wait()
    signal.signal(signal.SIGTERM, earlier_handler)
    return status
