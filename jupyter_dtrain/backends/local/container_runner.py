"""Runs one node's agent in a container: gets the image, starts the container, and removes it afterwards."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from ...images import DEFAULT_BASE, ImageError
from ...images.container_engines import ContainerEngine, NoEngine, find_engine
from ...images.dockerfiles import Dockerfile
from ...images.reference import Reference
from ...locks import Lock
from ...runtime.protocol.events import EventWriter
from ...runtime.protocol.launch import STOP_FILE, Launch
from ...runtime.setup.packages import CACHE_VARIABLE, cache_folder
from ...runtime.system.files import log_tail
from ...storage import scheme_of
from ..base import AttemptPaths, Request
from ..host import visible_gpus
from . import container_init, containers

# Only these variables enter the container. The rest are the image's own, as on a remote node.
_PASSED_ON = re.compile(
    r"DTRAIN_\w+|CUDA_VISIBLE_DEVICES|(?i:(HTTPS?|ALL|NO)_PROXY)|PIP_((EXTRA_)?INDEX_URL|TRUSTED_HOST)"
)
_GPU_OPTIONS = {"docker": ["--gpus=all"], "podman": ["--device=nvidia.com/gpu=all"]}


class ContainerRunner:
    def __init__(self, paths: AttemptPaths, request: Request, node: int) -> None:
        self._paths, self._request, self._node = paths, request, node
        self._image: str | None = request["images"][node]
        self._python, *self._arguments = request["commands"][node]
        self._init_script = str(paths.private / f"{node}.init.py")
        self._events = EventWriter(paths.out, node, paths.attempt)
        self._events.close()  # frees the writer's reserved disk space, since the agent reserves its own

    def run(self) -> int:
        shutil.copyfile(container_init.__file__, self._init_script)
        try:
            if engine := self._engine():
                return self._run_inside(engine)
            return self._run_agent([self._python, self._init_script], {})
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
        except NoEngine as error:
            self._warn(f"The job runs outside its container, since no container engine works here: {error}.")
            return None

    def _run_inside(self, engine: ContainerEngine) -> int:
        # One node pulls or builds, and the others find it done.
        with Lock(self._paths.private / "image.turn"), self._interruptible():
            image = self._pull_or_build(engine)
        cache = cache_folder() / "containers" / image[:24]  # a cached environment fits only one image
        cache.mkdir(parents=True, exist_ok=True)
        env = {**self._variables(), CACHE_VARIABLE: str(cache), "USER": _user_name()}
        command = self._container_command(engine, image, [*self._request["mounts"], str(cache)])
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

    def _pull_or_build(self, engine: ContainerEngine) -> str:
        """Makes sure that the engine has the node's image, and returns the image's id."""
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

    def _container_command(self, engine: ContainerEngine, image: str, mounts: list[str]) -> list[str]:
        """Returns the command that runs `container_init` in a new container."""
        name = f"dtrain-{self._paths.id}-{self._node}"
        options = ["--network=host", f"--user={_user_inside(engine)}"]
        options += [f"--volume={path}:{path}" for path in dict.fromkeys(mounts)]
        if engine.name != "buildah":
            containers.record_removal(self._paths, self._node, [engine.name, "rm", "--force", name])
            options += _GPU_OPTIONS[engine.name] if visible_gpus() else []
            options += ["--rm", "--interactive", "--ipc=host", "--security-opt=label=disable"]
            options.append("--entrypoint=python3")
            return [engine.name, "run", f"--name={name}", *options, image, self._init_script]
        if visible_gpus():
            self._warn("Buildah gives a container no GPUs. Docker and Podman do.")
        containers.record_removal(self._paths, self._node, ["buildah", "rm", name])
        engine.ask("from", "--pull-never", f"--name={name}", image)  # `buildah run` reports a failure here
        options += [*engine.isolation, "--terminal=false"]
        return ["buildah", "run", *options, name, "--", "python3", self._init_script]

    def _run_agent(self, command: list[str], env: dict[str, str]) -> int:
        """Runs the command. Variables go by pipe, so that no command line or engine record shows a secret."""
        alone = len(self._request["commands"]) == 1
        settings = {
            "arguments": self._arguments,
            "env": env,
            "leads": self._node == 0,
            "leader_file": None if alone else str(self._paths.private / "leader"),
            "stop_file": str(self._paths.out / STOP_FILE),
        }
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(settings).encode() + b"\n")
            started = container_init.STARTED in process.stdout
            code = process.wait()
        if not started:
            log = log_tail(self._paths.private / f"{self._node}.log")
            raise ImageError(
                f"{command[0]} could not start node {self._node}. "
                f"An image needs python3, version 3.9 or newer, on its PATH.\n{log}"
            )
        return code

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Lets a cancel stop a pull or a build. Killing the innermost process lets the engine clean up."""
        done = threading.Event()

        def watch() -> None:
            cleaning_up: set[psutil.Process] = set()
            while not done.wait(0.5):
                with contextlib.suppress(psutil.Error):
                    running = psutil.Process().children(recursive=True) if self._stopped() else []
                    for innermost in {each for each in running if not each.children()} - cleaning_up:
                        cleaning_up.update(each for each in innermost.parents() if each.ppid() == os.getpid())
                        innermost.kill()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _stopped(self) -> bool:
        return (self._paths.out / STOP_FILE).exists()

    def _warn(self, text: str) -> None:
        self._events.write("warning", text=text)


def _user_inside(engine: ContainerEngine) -> str:
    """Returns the container's UID:GID, so that the host user owns its files. Rootless engines need root."""
    if engine.name != "docker" or "rootless" in (engine.ask("info", "--format={{.SecurityOptions}}") or ""):
        return "0:0"
    return f"{os.getuid()}:{os.getgid()}"


def _user_name() -> str:
    """Returns the value for $USER. Libraries ask for the name, and the image's /etc/passwd may lack it."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "user"


def main(*_: str) -> None:
    sys.exit(ContainerRunner(*pickle.load(sys.stdin.buffer)).run())
