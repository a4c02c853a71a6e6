"""Starts a real Jupyter server with only our extension, and fills job stores for it to serve."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import requests

from jupyter_dtrain.context import Origin
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from jupyter_dtrain.runtime.system.network import ReservedPort
from jupyter_dtrain.snapshot import Curve, LogLine, State
from jupyter_dtrain.store.record import Record
from jupyter_dtrain.store.store import new_id
from tests.support.jobs import until

BASE = "/user/some%40one/"


class Client(requests.Session):
    def __init__(self, url, token):
        super().__init__()
        self.url, self.trust_env = url, False
        self.headers["Authorization"] = f"token {token}"

    def ask(self, path, method="GET", **parameters):
        prepared = self.prepare_request(requests.Request(method, self.url, params=parameters))
        prepared.url = prepared.url.replace(self.url, self.url + path, 1)  # keeps any `..` in the path
        return self.send(prepared, allow_redirects=False, timeout=120)

    def json(self, path, **parameters):
        reply = self.ask(path, **parameters)
        assert reply.status_code == 200, reply.text
        return reply.json()


@contextlib.contextmanager
def jupyter_server(root, home, prelude="pass"):
    """Yields a client of a new server. `prelude` is code that runs in the server before it starts."""
    port, token = ReservedPort(), os.urandom(16).hex()
    settings = {
        "IdentityProvider.token": token,
        "ServerApp.port": port.number,
        "ServerApp.port_retries": 0,
        "ServerApp.ip": "127.0.0.1",
        "ServerApp.base_url": BASE,
        "ServerApp.root_dir": root,
        "ServerApp.allow_root": True,
        "ServerApp.log_level": "ERROR",
        "ServerApp.jpserver_extensions": {"jupyter_dtrain": True},
    }
    own = {
        name: str(Path(home).with_name("jupyter")) for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR")
    }
    env = {**os.environ, **own, "DTRAIN_HOME": str(home), "JUPYTER_NO_CONFIG": "1"}
    code = f"{prelude}\nfrom jupyter_server.serverapp import main; main()"
    command = [sys.executable, "-c", code, *(f"--{key}={value}" for key, value in settings.items())]
    with (
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL) as server,
        Client(f"http://127.0.0.1:{port.number}{BASE}dtrain/api/", token) as client,
    ):

        def is_up():
            assert server.poll() is None
            with contextlib.suppress(requests.ConnectionError):
                return client.ask("clusters").ok

        try:
            until(is_up)
            yield client
        finally:
            server.kill()


def add_finished_job(store, submitted_at, name="train", state=State.SUCCEEDED, backend="local"):
    """Writes a job's folder as a submit and a follower would, without running anything."""
    where = (Origin("/"), sys.executable, backend, "jupyter_dtrain.backends.local:LocalBackend", {}, {})
    record = Record(new_id(), name, submitted_at, *where, "none", "1 node × 1 proc")
    folder = store.folder(record.id)
    folder.path.mkdir(parents=True)
    folder.create(record, Launch(record.id, "none", (Node(),)))
    seen = {"tail": (LogLine("rank 0", "loss 0.5"),) * 20, "curves": (Curve("loss", ((0, 0.5),)),)}
    folder.save(dataclasses.replace(record.first_snapshot(), state=state, ended_at=submitted_at, **seen))
    return folder
