"""Runs one real Ray cluster for all tests, behind a proxy that can limit, refuse or drop requests."""

import contextlib
import http.client
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jupyter_dtrain.backends.ray.dashboard import Dashboard
from tests.harnesses import Harness
from tests.support.folders import paths_under
from tests.support.ray import ray_cluster

TOKEN = "0123456789abcdef-of-the-tests"
_LIST_KEYS = """
import os
from ray._raylet import GcsClient
client = GcsClient(address=os.environ["RAY_ADDRESS"])
for space in (None, b"dtrain"):
    print(*(key.decode(errors="replace") for key in client.internal_kv_keys(b"", space)))
"""


class Ingress(ThreadingHTTPServer):
    """Serves a dashboard under a path prefix."""

    daemon_threads = True
    prefix = "/ray/team/main"

    def __init__(self, port, tls=None):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.max_body_bytes, self.loses_submit_reply = port, None, False
        self.canned = None  # (status, headers, body) in answer to everything
        self.seen = []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}{self.prefix}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        """Ignores clients that disconnect, as when a test kills a follower."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        ingress, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        ingress.seen.append((self.command, self.path))
        if ingress.canned:
            return self.answer(*ingress.canned)
        if not self.path.startswith(ingress.prefix):
            return self.answer(404, {}, b"no such route")
        if ingress.max_body_bytes and len(body) > ingress.max_body_bytes:
            return self.answer(413, {}, b"")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ingress.target)) as connection:
            connection.request(self.command, self.path.removeprefix(ingress.prefix), body, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()
        is_submit = (self.command, self.path) == ("POST", f"{ingress.prefix}/api/jobs/")
        if is_submit and ingress.loses_submit_reply:
            ingress.loses_submit_reply = False
            return None
        return self.answer(reply.status, {"Content-Type": reply.headers.get("Content-Type", "")}, content)

    do_GET = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="session")
def shared_ray(tmp_path_factory):
    """Yields a head and two workers, of which one has two logical A100s. Their pip finds only `wheels`."""
    wheels = tmp_path_factory.mktemp("wheels")
    pip = {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_CONSTRAINT": "",
    }
    with_gpus = {"cpus": 2, "gpus": 2, "resources": {"accelerator_type:A100": 1, "second": 9}}
    with ray_cluster(
        {"cpus": 1}, {"cpus": 2, "resources": {"first": 9}}, with_gpus, token=TOKEN, env=pip
    ) as cluster:
        cluster.wheels = wheels
        cluster.dashboard = Dashboard(cluster.url, lambda: {"Authorization": f"Bearer {TOKEN}"})
        yield cluster


@pytest.fixture
def ray_ingress(shared_ray):
    with Ingress(shared_ray.dashboard_port) as ingress:
        yield ingress


@pytest.fixture
def on_ray(shared_ray, ray_ingress, project, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)

    def leftovers(job_id):
        env = {**os.environ, **shared_ray.environment()}
        keys = subprocess.check_output([sys.executable, "-c", _LIST_KEYS], env=env, text=True).split()
        found = [*keys, *shared_ray.dashboard.jobs(), *paths_under(shared_ray.folder, f"*{job_id}*")]
        return [each for each in found if job_id in str(each)]

    return Harness(
        {"backend": "ray", "address": ray_ingress.url, "poll": 0.5},
        lose_next_reply=lambda: setattr(ray_ingress, "loses_submit_reply", True),
        leftovers=leftovers,
    )
