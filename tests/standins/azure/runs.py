"""A command job, as real processes on this host. A mount is a link to its container's folder."""

import os
import re
import sys
import threading
import time

import isodate

from jupyter_dtrain.runtime.system.network import ReservedPort

from ..vertex.containers import SYSTEM_PATH, Container, host_variables
from ..vertex.images import KEPT, pull
from ..vertex.replicas import Replica

REFERENCE = re.compile(r"\$\{\{\s*(inputs|outputs)\.(\w+)\s*\}\}")
GRACE = 3


class Run:
    """Runs one job. `mounts` has a folder and a path in it for each ("inputs" or "outputs", NAME)."""

    def __init__(self, name, properties, image, mounts, root, artifacts, obstacle, released):
        self.name, self.properties, self.artifacts = name, properties, artifacts
        self.status, self.error, self.created = "Starting", None, time.time()
        self.cluster = (properties.get("computeId") or "").rpartition("/")[2]
        self.nodes = (properties.get("resources") or {}).get("instanceCount", 1)
        self._image, self._mounts, self._root, self._host = image, mounts, root, host_variables()
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._live, args=(obstacle, released), daemon=True)
        self._thread.start()

    @property
    def active(self):
        return self.status not in ("Completed", "Failed", "Canceled")

    def cancel(self):
        self._cancelled.set()

    def shown_status(self):
        return "CancelRequested" if self.active and self._cancelled.is_set() else self.status

    def wait(self):
        self._thread.join(60)

    def _live(self, obstacle, released):
        self.status = "Queued"
        while not self._cancelled.wait(0.05) and not released.is_set():
            pass
        if not self._cancelled.is_set():
            self.error = obstacle or self._missing_mount() or self._execute()
        self.status = "Canceled" if self._cancelled.is_set() else "Failed" if self.error else "Completed"

    def _missing_mount(self):
        for (side, name), (folder, path) in self._mounts.items():
            if not (folder / path if side == "inputs" else folder).exists():
                return f"Failed to mount {name}: the requested stream was not found."
            if side == "outputs":
                (folder / path).mkdir(parents=True, exist_ok=True)
        return None

    def _execute(self):
        limit = (self.properties.get("limits") or {}).get("timeout")
        deadline = time.time() + (isodate.parse_duration(limit).total_seconds() if limit else float("inf"))
        port = ReservedPort()
        replicas = [self._start(rank, variables) for rank, variables in enumerate(self._ranks(port.number))]
        self.status = "Running"
        while not self._cancelled.wait(0.05):
            if any(each.status for each in replicas) or all(each.status == 0 for each in replicas):
                break
            if time.time() > deadline:
                self.cancel()
        failed = next((each for each in replicas if each.status), None)
        self.status, deadline = "Finalizing", time.time() + GRACE
        for replica in replicas:
            replica.terminate()
        while time.time() < deadline and any(each.status is None for each in replicas):
            time.sleep(0.05)
        for replica in replicas:
            replica.kill()
            replica.wait()
        port.release()
        return failed and f"Execution failed. User process exited with status code {failed.status}."

    def _ranks(self, port):
        if not (distribution := self.properties.get("distribution")):
            return [{}]  # without one, the command runs on the first node alone
        each = distribution.get("processCountPerInstance") or 1
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": self.nodes * each}
        return [
            {**shared, "RANK": rank, "NODE_RANK": rank // each, "LOCAL_RANK": rank % each}
            for rank in range(self.nodes * each)
        ]

    def _start(self, rank, variables):
        log = self.artifacts / "user_logs" / (f"std_log_process_{rank}.txt" if variables else "std_log.txt")
        log.parent.mkdir(parents=True, exist_ok=True)

        def append(text, _severity):
            with log.open("a") as file:
                print(text, file=file)

        return Replica(lambda: self._container(self._root / str(rank), variables), append)

    def _container(self, root, variables):
        for name in ("home", "tmp", "wd", "mounts"):
            (root / name).mkdir(parents=True)
        values = {
            ("inputs", name): each.get("value")
            for name, each in (self.properties.get("inputs") or {}).items()
        }
        for key, (folder, path) in self._mounts.items():
            values[key] = root / "mounts" / "_".join(key)
            values[key].symlink_to(folder / path)
        image = pull(self._image, root)

        def relocate(text):
            return (
                re.sub(rf"(?<![\w./~-])/{KEPT}(?![\w.-])", lambda _: str(root / KEPT), text)
                if image
                else text
            )

        environment = {"HOME": root / "home", "TMPDIR": root / "tmp", "LANG": "C.UTF-8", **self._host}
        environment |= dict(relocate(each).split("=", 1) for each in (image or {}).get("Env") or [])
        environment |= self.properties.get("environmentVariables") or {}
        environment |= {"AZUREML_RUN_ID": self.name, **variables}
        for name, parts in {
            "PATH": [os.path.dirname(sys.executable), environment.get("PATH", SYSTEM_PATH)],
            "PYTHONPATH": [self._host.get("PYTHONPATH"), environment.get("PYTHONPATH")],  # the guard stays
        }.items():
            environment[name] = os.pathsep.join(dict.fromkeys(filter(None, parts)))
        command = REFERENCE.sub(
            lambda found: str(values[found.groups()]), relocate(self.properties["command"])
        )
        environment = {name: str(value) for name, value in environment.items()}
        return Container([["bash", "-c", command]], environment, root / "wd")
