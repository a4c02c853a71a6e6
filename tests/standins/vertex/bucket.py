"""The storage emulator, and a folder that mirrors it both ways as the /gcs mount would."""

import io
import os
import shutil
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

from .protocol import PROJECT_NUMBER, REGION


class StorageHandler(RequestHandler):
    def __init__(self, current_faults, *arguments):
        self.current_faults = current_faults
        super().__init__(*arguments)

    def parse_request(self):
        parsed = super().parse_request()
        if parsed and (code := self.current_faults().storage_outage):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(code)
            return False
        self.storage.lock.acquire()  # the emulator was written for one request at a time
        self.locked = True
        return parsed

    def do_POST(self):
        # gcsfs ends an upload with a bare LF, and the emulator would take a CR before it for framing.
        if self.headers.get_content_type() == "multipart/related" and "Content-Length" in self.headers:
            with self.rfile:
                body = self.rfile.read(int(self.headers["Content-Length"]))
            boundary = b"--" + self.headers.get_boundary().encode()
            if body.lstrip().startswith(boundary + b"\n"):
                content, _, end = body.rpartition(b"\n" + boundary)
                body = content + b"\r\n" + boundary + end
            self.rfile = io.BytesIO(body)
            self.headers.replace_header("Content-Length", str(len(body)))
        super().do_POST()

    def handle_one_request(self):
        self.locked = False
        try:
            super().handle_one_request()
        finally:
            if self.locked:
                self.storage.lock.release()


class MountedStorage(Storage):
    """Objects reach the folder as they are written. Files reach the bucket at the next `sync`."""

    def __init__(self, folder):
        super().__init__(use_memory_fs=True, project_number=PROJECT_NUMBER)
        self.mount, self.lock, self.endpoint = folder / "gcs", threading.RLock(), ""
        self._incoming = folder / "incoming"
        self._mirrored = {}  # path: how the file looked when it last matched its object
        self.mount.mkdir(parents=True, exist_ok=True)

    def add_bucket(self, name, location=REGION):
        buckets.create_bucket(name, self)
        kind = "region" if "-" in location else "multi-region"
        self.buckets[name].update(
            location=location.upper(), locationType=kind, softDeletePolicy={"retentionDurationSeconds": "0"}
        )

    def names(self, bucket):
        with self.lock:
            return sorted(self.objects.get(bucket, {}))

    def exists(self, uri):
        bucket, _, name = uri.removeprefix("gs://").partition("/")
        return name in self.objects.get(bucket, {})

    def read(self, uri):
        bucket, _, name = uri.removeprefix("gs://").partition("/")
        with self.lock:
            if not self.exists(uri):
                raise FileNotFoundError(uri)
            return self.get_file(bucket, name)

    def put(self, bucket, name, data):
        with self.lock:
            self.create_file(bucket, name, data, self._describe(bucket, name, data))

    def empty(self):
        """Removes all objects and their files, since each `sync` looks at every file."""
        with self.lock:
            for bucket in self.buckets:
                shutil.rmtree(self.mount / bucket)
                (self.mount / bucket).mkdir()
                for name in self.names(bucket):
                    super().delete_file(bucket, name)
            self._mirrored.clear()

    def create_bucket(self, bucket_name, bucket_obj):
        (self.mount / bucket_name).mkdir(exist_ok=True)
        return super().create_bucket(bucket_name, bucket_obj)

    def create_file(self, bucket_name, file_name, content, file_obj, file_id=None):
        super().create_file(bucket_name, file_name, content, file_obj, file_id)
        path = self.mount / bucket_name / file_name.lstrip("/")
        # Not every object can be a file, such as "a" beside "a/b". The mount hides those.
        with suppress(FileExistsError, IsADirectoryError, NotADirectoryError):
            if file_name.endswith("/"):
                path.mkdir(parents=True, exist_ok=True)
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            self._incoming.write_bytes(content)
            look = _look(self._incoming)
            self._incoming.replace(path)
            self._mirrored[str(path)] = look

    def delete_file(self, bucket_name, file_name):
        super().delete_file(bucket_name, file_name)
        path = self.mount / bucket_name / file_name.lstrip("/")
        if self._mirrored.pop(str(path), None):
            path.unlink(missing_ok=True)

    def sync(self, settled=0):
        """Uploads closed files, and drops deleted ones.

        Files newer than `settled` seconds wait, or one could overtake an older one that the walk missed.
        """
        with self.lock:
            newest = time.time_ns() - settled * 1e9 if settled else float("inf")
            found = {
                path: look
                for bucket in self.buckets
                for folder, _, names in os.walk(self.mount / bucket)
                for name in names
                if (look := _look(path := os.path.join(folder, name)))
            }
            changed = {path for path, look in found.items() if self._mirrored.get(path) != look}
            changed = {path for path in changed if found[path][0] < newest}
            for path in changed and changed - _open_for_writing():
                with suppress(FileNotFoundError):
                    self._upload(path, found[path])
            for path in self._mirrored.keys() - found.keys():
                del self._mirrored[path]
                super().delete_file(*self._object_of(path))

    def _upload(self, path, look):
        data = Path(path).read_bytes()
        if _look(path) == look:
            bucket, name = self._object_of(path)
            super().create_file(bucket, name, data, self._describe(bucket, name, data))
            self._mirrored[path] = look

    def _object_of(self, path):
        return os.path.relpath(path, self.mount).split("/", 1)

    def _describe(self, bucket, name, data):
        kind, size = "application/octet-stream", str(len(data))
        return objects._checksums(
            data, objects._make_object_resource(self.endpoint, bucket, name, kind, size)
        )

    def _write_config_to_file(self):
        """The emulator would serialise its whole index at each write, and nothing here reads it back."""


def _look(path):
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_mtime_ns, status.st_size, status.st_ino
    return None


def _open_for_writing():
    paths = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{descriptor}"
                with suppress(OSError):
                    if os.lstat(link).st_mode & stat.S_IWUSR:
                        paths.add(os.readlink(link))
    return paths
