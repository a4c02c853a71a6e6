"""A node's keeper: gets its image, runs its agent in a container, and removes that afterwards."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from ...images import DEFAULT_BASE, ImageError
from ...images.dockerfiles import Dockerfile
from ...images.engines import ContainerEngine, NoEngine, find_engine
from ...images.reference import Reference
from ...locks import Lock
from ...runtime.protocol.events import EventWriter
from ...runtime.protocol.launch import STOP_FILE, Launch
from ...runtime.setup.packages import CACHE_VARIABLE, cache_folder
from ...storage import scheme_of
from ..base import AttemptPaths, Request
from ..host import visible_gpus
from . import container_init, containers

# All else is the image's own, as it would be on a remote node.
_PASSED_ON = re.compile(
    r"DTRAIN_\w+|CUDA_VISIBLE_DEVICES|(?i:(HTTPS?|ALL|NO)_PROXY)|PIP_((EXTRA_)?INDEX_URL|TRUSTED_HOST)"
)
_GPU_OPTIONS = {"docker": ["--gpus=all"], "podman": ["--device=nvidia.com/gpu=all"]}


class ContainerRunner:
    def __init__(self, paths: AttemptPaths, request: Request, node: int) -> None:
        self._paths, self._request, self._node = paths, request, node
        self._image: str | None = request["images"][node]
        self._python, *self._arguments = request["commands"][node]
        self._starter = str(paths.private / f"{node}.starter.py")
        self._events = EventWriter(paths.out, node, paths.attempt)
        self._events.close()  # gives up the space that it sets aside, which is the agent's concern

    def run(self) -> int:
        shutil.copyfile(container_init.__file__, self._starter)
        try:
            if engine := self._engine():
                return self._run_inside(engine)
            return self._run_agent([self._python, self._starter], {})
        except ImageError as error:
            if not self._stopped():
                summary, _, details = str(error).partition("\n")
                self._events.write("failure", summary=summary, traceback=details)
            self._events.write("node", state="ended", succeeded=False)
            return 1
        finally:
            containers.remove(self._paths, self._node)

    def _engine(self) -> ContainerEngine | None:
        if not self._image and not self._request["dockerfile"]:
            return None
        try:
            return find_engine(lambda line: self._events.write("log", rank=None, text=f"{line}\n"))
        except NoEngine as faults:
            self._warn(f"The job runs outside its container, since no container engine works here: {faults}.")
            return None

    def _run_inside(self, engine: ContainerEngine) -> int:
        # One node pulls or builds, and the others find it done.
        with Lock(self._paths.private / "image.turn"), self._interruptible():
            image = self._provide_image(engine)
        cache = cache_folder() / "containers" / image[:24]  # an environment fits only its own image
        cache.mkdir(parents=True, exist_ok=True)
        env = {**self._variables(), CACHE_VARIABLE: str(cache), "USER": _user_name()}
        command = self._container(engine, image, [*self._request["mounts"], str(cache)])
        return self._run_agent(command, env)

    def _variables(self) -> dict[str, str]:
        launch = Launch.read(self._paths.launch)
        stores = [scheme_of(source.origin) for source in launch.data.values() if source.driver]
        of_stores = tuple(prefix for store in stores for prefix in store.variables)
        return {
            name: value
            for name, value in os.environ.items()
            if name in launch.secret_names or name.startswith(of_stores) or _PASSED_ON.fullmatch(name)
        }

    def _provide_image(self, engine: ContainerEngine) -> str:
        """Returns its id."""
        if self._stopped():
            raise ImageError("The job was stopped.")
        name = self._image or DEFAULT_BASE
        reference = Reference.parse(name)
        if self._request["dockerfile"]:
            dockerfile = Dockerfile.read(Path(self._request["dockerfile"]), reference)
            name = f"localhost/dtrain:{dockerfile.digest()[:32]}"
            if not engine.id_of(name):
                engine.build(dockerfile, name)
        elif not engine.id_of(name):
            engine.pull(reference)
            name = str(reference)
        if image := engine.id_of(name):
            return image
        raise ImageError(f"{engine.name} has lost {name}. Submit the job again.")

    def _container(self, engine: ContainerEngine, image: str, mounts: list[str]) -> list[str]:
        """The command that runs the starter in it."""
        name = f"dtrain-{self._paths.id}-{self._node}"
        options = ["--network=host", f"--user={_user_inside(engine)}"]
        options += [f"--volume={path}:{path}" for path in dict.fromkeys(mounts)]
        if engine.name != "buildah":
            containers.note_removal(self._paths, self._node, [engine.name, "rm", "--force", name])
            options += _GPU_OPTIONS[engine.name] if visible_gpus() else []
            options += ["--rm", "--interactive", "--ipc=host", "--security-opt=label=disable"]
            return [
                engine.name,
                "run",
                f"--name={name}",
                *options,
                "--entrypoint=python3",
                image,
                self._starter,
            ]
        if visible_gpus():
            self._warn("Buildah gives a container no GPUs. Docker and Podman do.")
        containers.note_removal(self._paths, self._node, ["buildah", "rm", name])
        engine.ask("from", "--pull-never", f"--name={name}", image)  # if this fails, so does the run
        options += [*engine.isolation, "--terminal=false"]
        return ["buildah", "run", *options, name, "--", "python3", self._starter]

    def _run_agent(self, command: list[str], env: dict[str, str]) -> int:
        """The variables go by pipe, so that neither a command line nor the engine's records show a secret."""
        alone = len(self._request["commands"]) == 1
        order = {
            "arguments": self._arguments,
            "env": env,
            "leads": self._node == 0,
            "leader_file": None if alone else str(self._paths.private / "leader"),
            "stop_file": str(self._paths.out / STOP_FILE),
        }
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(order).encode() + b"\n")
            started = container_init.STARTED in process.stdout
            code = process.wait()
        if not started:
            said = (self._paths.private / f"{self._node}.log").read_text(errors="replace")[-2000:].strip()
            raise ImageError(
                f"{command[0]} could not start node {self._node}. "
                f"An image needs python3, version 3.9 or newer, on its PATH.\n{said}"
            )
        return code

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """A cancel ends the engine's work from the inside out, which lets it clear up after itself."""
        over = threading.Event()

        def watch() -> None:
            clearing_up: set[psutil.Process] = set()
            while not over.wait(0.5):
                with contextlib.suppress(psutil.Error):
                    running = psutil.Process().children(recursive=True) if self._stopped() else []
                    for innermost in {each for each in running if not each.children()} - clearing_up:
                        clearing_up.update(each for each in innermost.parents() if each.ppid() == os.getpid())
                        innermost.kill()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _stopped(self) -> bool:
        return (self._paths.out / STOP_FILE).exists()

    def _warn(self, text: str) -> None:
        self._events.write("warning", text=text)


def _user_inside(engine: ContainerEngine) -> str:
    """The one whose files are the user's own outside. Only Docker's daemon doesn't map root to them."""
    if engine.name == "docker" and "rootless" not in (
        engine.ask("info", "--format={{.SecurityOptions}}") or ""
    ):
        return f"{os.getuid()}:{os.getgid()}"
    return "0:0"


def _user_name() -> str:
    """Libraries ask for it, and the image's /etc/passwd may not have it."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "user"


def main(node_folder: str) -> None:
    folder = Path(node_folder)
    job = json.loads(folder.with_name("job.json").read_bytes())
    name, attempt = job["site"].pop("id"), job["site"].pop("attempt")
    paths = AttemptPaths(name, attempt=attempt, **{key: Path(value) for key, value in job["site"].items()})
    sys.exit(ContainerRunner(paths, job["request"], int(folder.name)).run())
