"""The stand-in as tests see it."""

import functools
import sys
import threading
from contextlib import ExitStack
from http.server import ThreadingHTTPServer
from pathlib import Path

from .bucket import MountedStorage, StorageHandler
from .protocol import PROJECT, PROJECT_NUMBER, REGION
from .routes import ApiHandler, Services


class Vertex:
    """`with Vertex(folder) as vertex:` serves on loopback, from threads of this process."""

    project, project_number, region, bucket = PROJECT, PROJECT_NUMBER, REGION, "stand-in-bucket"

    def __init__(self, folder):
        self._folder = Path(folder).resolve()
        self._storage = MountedStorage(self._folder)
        self._storage.add_bucket(self.bucket)
        self.mount = self._storage.mount
        self._closing, self._cleanup = threading.Event(), ExitStack()

    def __enter__(self):
        self.endpoint = self._serve(functools.partial(ApiHandler, lambda: self._services))
        self.storage_endpoint = self._serve(
            functools.partial(StorageHandler, lambda: self.faults, self._storage)
        )
        self._storage.endpoint = self.storage_endpoint
        self._services = self._new_services()
        mirror = threading.Thread(target=self._mirror, daemon=True)
        mirror.start()
        self._cleanup.callback(mirror.join)
        return self

    def __exit__(self, *_):
        with self._cleanup:
            self._closing.set()
            self.reset()

    def reset(self):
        """Stops all replicas, and forgets all jobs, faults and objects."""
        old, self._services = self._services, self._new_services()
        with old.lock:
            for job in old.jobs.by_id.values():
                job.abandon()
        self._storage.empty()

    @property
    def faults(self):
        return self._services.faults

    @property
    def jobs(self):
        """Returns the jobs that are not deleted, oldest first, as the API shows them now."""
        return [job.resource() for job in list(self._services.jobs.by_id.values())]

    @property
    def models(self):
        """Returns one model for each version."""
        return self._services.models.versions

    @property
    def secrets(self):
        return self._services.secrets.values

    @property
    def log_calls(self):
        """Returns the `time.time()` of each entries:list, including refused ones."""
        return self._services.logs.calls

    def restart(self, task_name, sigterm=False):
        """Restarts a replica as maintenance does. Returns once it is dead; it starts again unless held."""
        self._services.jobs.newest_with(task_name).restart(task_name, sigterm)

    def preempt(self, task_name):
        """Takes spot machines back: each replica gets SIGTERM, and all start again, six times at most."""
        self._services.jobs.newest_with(task_name).preempt(task_name)

    def out_of_memory(self, task_name):
        self._services.jobs.newest_with(task_name).out_of_memory(task_name)

    def add_bucket(self, name, location):
        self._storage.add_bucket(name, location)

    def objects(self, prefix=""):
        return [name for name in self._storage.names(self.bucket) if name.startswith(prefix)]

    def put(self, name, data):
        self._storage.put(self.bucket, name, data.encode() if isinstance(data, str) else data)

    def get(self, name):
        return self._storage.read(f"gs://{self.bucket}/{name}")

    def _new_services(self):
        endpoints = {
            "GCE_METADATA_HOST": self.endpoint.removeprefix("http://"),
            "STORAGE_EMULATOR_HOST": self.storage_endpoint,
        }
        return Services(self._folder / "replicas", self._storage, endpoints)

    def _serve(self, handler):
        server = _Server(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._cleanup.callback(server.server_close)
        self._cleanup.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def _mirror(self):
        while not self._closing.wait(0.05):
            if not all(job.finished for job in list(self._services.jobs.by_id.values())):
                self._storage.sync(settled=0.02)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill clients on purpose
            super().handle_error(request, client_address)
