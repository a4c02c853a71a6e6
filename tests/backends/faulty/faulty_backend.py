"""A backend from another package, which fails on demand: a test makes a file named after the fault.

It runs `local` in another folder, the "remote". For an example to copy, see writing-a-backend.md.
"""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path

from jupyter_dtrain.backends import Backend, Check, Cluster
from jupyter_dtrain.backends.base import SupportsClusters
from jupyter_dtrain.backends.local import LocalBackend, LocalOptions
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.spec.flags import flag


@dataclass(frozen=True)
class FaultyOptions:
    remote: str = flag("DIR", "Where the faulty backend keeps its jobs.", group="faulty")
    key: str | None = flag("KEY", "Opens a locked remote.", credential="FAULTY_KEY", group="faulty")


class FaultyBackend(Backend[FaultyOptions], SupportsClusters):
    Options = FaultyOptions
    poll_seconds = 0.05
    audience = ("remote",)

    def __init__(self, options):
        super().__init__(options)
        self._local = LocalBackend(LocalOptions())

    def plan(self, paths, brief):
        return self._local.plan(self._remote_paths(paths), brief)

    def submit(self, paths, request, secrets, progress):
        if self._fault("quota"):
            raise Refused("The remote is full.")
        far = self._remote_paths(paths)
        shutil.copytree(paths.bundle, far.bundle)
        shutil.copy(paths.launch, far.launch)
        self._local.submit(far, request, secrets, progress)
        if self._fault("lose-reply"):
            raise ConnectionError("the reply was lost")

    def status(self, paths, request):
        if self._fault("unreachable"):
            raise ConnectionError("the remote does not answer")
        self._unlock()
        return self._local.status(self._remote_paths(paths), request)

    def read(self, paths, request):
        self._local.read(self._remote_paths(paths), request)
        for path in self._remote_paths(paths).out.rglob("*"):
            copy = paths.out / path.relative_to(self._remote_paths(paths).out)
            if path.is_file() and path.name != "reserved":
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)

    def cancel(self, paths, request, *, force=False):
        self._local.cancel(self._remote_paths(paths), request, force=force)

    def diagnose(self, spec):
        print("an SDK's chatter")
        there = Path(self.options.remote).is_dir()
        return [Check("remote", self.options.remote, fix="" if there else f"mkdir {self.options.remote}")]

    def release(self, paths, request):
        shutil.rmtree(self._remote_paths(paths).private, ignore_errors=True)
        if self._fault("stuck"):
            raise ConnectionError("the machines are not yet back")

    def delete(self, paths, request):
        self._unlock()
        shutil.rmtree(Path(self.options.remote, paths.id), ignore_errors=True)

    def plan_cluster(self, name, spec, pools):
        return {"name": name, "shape": f"{sum(pool.replicas for pool in pools)} nodes"}

    def cluster_up(self, request, secrets, wait, progress):
        Path(self.options.remote, f"{request['name']}.cluster").write_text(request["shape"])
        for news in ("queued", "queued", "pulling the image") if wait else ():
            progress(news)
        return self.clusters(request["name"])[0]

    def clusters(self, name):
        found = sorted(Path(self.options.remote).glob(f"{name or '*'}.cluster"))
        if name and not found:
            raise Refused(f"There is no cluster {name}.")
        return [Cluster(path.stem, "ready", path.read_text()) for path in found]

    def cluster_down(self, name, progress):
        self.clusters(name)
        Path(self.options.remote, f"{name}.cluster").unlink()

    def _unlock(self):
        if self._fault("locked") and self.options.key != Path(self.options.remote, "locked").read_text():
            raise Refused("The remote is locked.")

    def _remote_paths(self, paths):
        local = {key: path for key, path in vars(paths).items() if isinstance(path, Path)}
        far = {key: Path(self.options.remote, paths.id, path.name) for key, path in local.items()}
        return dataclasses.replace(paths, **far)

    def _fault(self, name):
        return Path(self.options.remote, name).exists()
