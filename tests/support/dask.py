"""Starts a real Dask cluster, with the scheduler and each worker in a process of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from jupyter_dtrain.runtime.frameworks.engines.engine_process import DaskProcess
from jupyter_dtrain.runtime.frameworks.engines.tls_identity import write_identity
from jupyter_dtrain.runtime.system.network import ReservedPort
from tests.support.jobs import until

_QUIET = {  # an idle process would profile itself fifty times a second
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "2s",
}


class DaskCluster:
    """Starts a scheduler. `prefix` goes before its command, and workers reach it at `host`."""

    def __init__(self, folder, *, tls=True, host="127.0.0.1", prefix=(), env=None):
        self.folder, self._host, self._env = Path(folder), host, env or {}
        self.folder.mkdir(parents=True, exist_ok=True)
        self.identity = write_identity(self.folder / "identity.pem", os.urandom(8).hex()) if tls else None
        self._port = ReservedPort()
        self.processes, self._members = {}, {}
        self._start("scheduler", host, prefix, {}, is_scheduler=True)
        self.address = self._members["scheduler"].cluster_address

    @property
    def flags(self):
        tls = {"ca": self.identity, "cert": self.identity, "key": self.identity} if self.identity else {}
        return {"backend": "dask", "address": self.address, **tls}

    @property
    def words(self):
        return [word for name, value in self.flags.items() for word in (f"--{name}", value)]

    def add_worker(self, name, *, host="127.0.0.1", prefix=(), env=None, threads=1, stock=False):
        """Starts a worker. With `stock` it uses Dask's own command, which `wait` does not wait for."""
        self._start(name, host, prefix, env or {}, stock=stock, threads=threads)
        return self

    def wait(self):
        for name, member in self._members.items():
            until(lambda: member.ready.exists() or self.processes[name].poll() is not None)  # noqa: B023
            assert member.ready.exists(), self.log(name)
        return self

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def client(self):
        from distributed import Client, Security

        files = dict.fromkeys(("tls_ca_file", "tls_client_cert", "tls_client_key"), self.identity)
        return Client(
            self.address, security=Security(**files) if self.identity else None, set_as_default=False
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for name in self.processes:
            with contextlib.suppress(OSError):
                self.kill(name)
        self._port.release()

    def _start(self, name, host, prefix, env, stock=False, **options):
        home = self.folder / name
        home.mkdir()
        member = DaskProcess(
            str(home), host, self._host, self._port.number, identity=self.identity, name=name, **options
        )
        command = member.command(sys.executable)
        if stock:
            command = [sys.executable, "-m", "distributed.cli.dask_worker", self.address, "--no-dashboard"]
            command += ["--name", name, "--host", host, "--dashboard-address", f"{host}:0"]
        else:
            self._members[name] = member
        folders = dict.fromkeys(("DASK_TEMPORARY_DIRECTORY", "DTRAIN_SCRATCH"), str(home))
        own = {name: value for name, value in os.environ.items() if not name.startswith("DTRAIN_")}
        own |= {**member.environment(), **folders, "DTRAIN_CACHE": str(self.folder / "cache")}
        own |= _QUIET
        with open(self.folder / f"{name}.log", "wb") as log:
            self.processes[name] = subprocess.Popen(
                [*prefix, *command],
                env={**own, **self._env, **env},
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
