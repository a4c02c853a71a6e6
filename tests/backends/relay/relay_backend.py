"""A backend from another package, as a vendor would write one. Its agents work far from the job's folder."""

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
class RelayOptions:
    yard: str = flag("DIR", "Where the relay keeps its jobs.", group="relay")
    key: str | None = flag("KEY", "Opens a locked yard.", credential="RELAY_KEY", group="relay")


class RelayBackend(Backend[RelayOptions], SupportsClusters):
    Options = RelayOptions
    poll_seconds = 0.05
    audience = ("yard",)

    def __init__(self, options):
        super().__init__(options)
        self._local = LocalBackend(LocalOptions())

    def plan(self, paths, brief):
        return self._local.plan(self._far(paths), brief)

    def submit(self, paths, request, secrets, progress):
        if self._fault("quota"):
            raise Refused("The yard is full.")
        far = self._far(paths)
        shutil.copytree(paths.bundle, far.bundle)
        shutil.copy(paths.launch, far.launch)
        self._local.submit(far, request, secrets, progress)
        if self._fault("lose-reply"):
            raise ConnectionError("the reply was lost")

    def status(self, paths, request):
        if self._fault("unreachable"):
            raise ConnectionError("the yard does not answer")
        self._unlock()
        return self._local.status(self._far(paths), request)

    def read(self, paths, request):
        self._local.read(self._far(paths), request)
        for path in self._far(paths).out.rglob("*"):
            copy = paths.out / path.relative_to(self._far(paths).out)
            if path.is_file() and path.name != "ballast":
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)

    def cancel(self, paths, request, *, force=False):
        self._local.cancel(self._far(paths), request, force=force)

    def diagnose(self, spec):
        print("an SDK's chatter")
        there = Path(self.options.yard).is_dir()
        return [Check("yard", self.options.yard, fix="" if there else f"mkdir {self.options.yard}")]

    def release(self, paths, request):
        shutil.rmtree(self._far(paths).private, ignore_errors=True)
        if self._fault("stuck"):
            raise ConnectionError("the machines are not yet back")

    def delete(self, paths, request):
        self._unlock()
        shutil.rmtree(Path(self.options.yard, paths.id), ignore_errors=True)

    def plan_cluster(self, name, spec, pools):
        return {"name": name, "shape": f"{sum(pool.replicas for pool in pools)} nodes"}

    def cluster_up(self, request, secrets, wait, progress):
        Path(self.options.yard, f"{request['name']}.cluster").write_text(request["shape"])
        for news in ("queued", "queued", "pulling the image") if wait else ():
            progress(news)
        return self.clusters(request["name"])[0]

    def clusters(self, name):
        found = sorted(Path(self.options.yard).glob(f"{name or '*'}.cluster"))
        if name and not found:
            raise Refused(f"There is no cluster {name}.")
        return [Cluster(path.stem, "ready", path.read_text()) for path in found]

    def cluster_down(self, name, progress):
        self.clusters(name)
        Path(self.options.yard, f"{name}.cluster").unlink()

    def _unlock(self):
        if self._fault("locked") and self.options.key != Path(self.options.yard, "locked").read_text():
            raise Refused("The yard is locked.")

    def _far(self, paths):
        local = {key: path for key, path in vars(paths).items() if isinstance(path, Path)}
        far = {key: Path(self.options.yard, paths.id, path.name) for key, path in local.items()}
        return dataclasses.replace(paths, **far)

    def _fault(self, name):
        return Path(self.options.yard, name).exists()
