"""Copies objects between the job's folder on the head and --staging, so that they outlive the cluster.

The copying runs in a process of its own, since the bucket's driver may have to be installed first.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..system.polling import retry
from ..system.processes import in_background

_LARGEST_WRITE = 4 << 20  # bytes; an upload first asks what is there, which doubles the requests


class StagingCopier:
    """Starts the copying process and sends it requests from any thread. A failure drops all the rest."""

    def __init__(self, bundle: Path, uri: str, env: Mapping[str, str]) -> None:
        """`uri` is --staging's folder `dtrain`, to which all keys are relative."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, str(bundle / "lib"), "staging", uri],
                env={**os.environ, **env},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self.error = ""
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, Future[None]] = {}
        self._unsent = ThreadPoolExecutor(1)  # the socket may be full while the driver is installed
        in_background(self._read_replies)

    def save(self, file: Path, key: str) -> Future[None]:
        """Uploads the file, or removes the object if there is no such file."""
        return self._request("save", file, key)

    def load(self, key: str, file: Path) -> Future[None]:
        return self._request("load", file, key)

    def wait(self) -> None:
        """Returns once every request so far is done, or `error` is set."""
        with self._lock:
            waiting = list(self._waiting.values())
        for reply in waiting:
            reply.result()

    def _request(self, action: str, file: Path, key: str) -> Future[None]:
        reply: Future[None] = Future()
        with self._lock:
            if self.error:
                reply.set_result(None)
            else:
                self._waiting[number := next(self._numbers)] = reply
                line = json.dumps([number, action, str(file), key]).encode() + b"\n"
                self._unsent.submit(self._socket.sendall, line)
        return reply

    def _read_replies(self) -> None:
        error = ""
        with contextlib.suppress(OSError):
            for number, error in map(json.loads, self._socket.makefile("rb")):
                if error:
                    break
                with self._lock:
                    self._waiting.pop(number).set_result(None)
        self._process.kill()
        with self._lock:
            self.error = error or "the copy was killed"
            while self._waiting:
                self._waiting.popitem()[1].set_result(None)


def main(bundle: Path, uri: str) -> None:
    """Serves a `StagingCopier` on standard input, until the controller ends."""
    from ... import storage
    from ..output.bucket import BucketStore
    from ..protocol.launch import Packages
    from ..setup import data, packages

    controller, lock = socket.socket(fileno=0), threading.Lock()

    def reply(number: int | None, error: Exception | None) -> None:
        with lock:
            text = error and (" ".join(str(error).split()) or type(error).__name__)
            controller.sendall(json.dumps([number, text]).encode() + b"\n")

    def copy(action: str, file: Path, target: BucketStore) -> None:
        if action == "load":
            target.download(file)
        elif not file.exists():
            target.remove()
        elif file.stat().st_size <= _LARGEST_WRITE:
            target.write(file.read_bytes())
        else:
            target.upload(file)

    def is_transient(error: Exception) -> bool:
        return isinstance(error, storage.StorageError) and not error.permanent

    def serve(number: int, action: str, file: str, key: str) -> None:
        try:
            retry(lambda: copy(action, Path(file), BucketStore(uri) / key), 10, 0.5, is_transient)
            reply(number, None)
        except Exception as error:
            reply(number, error)

    os.environ.update(data.take_lent_credentials())
    try:
        if not storage.is_installed(driver := storage.scheme_of(uri).driver):
            python, _ = packages.provide(Packages(asked=(driver,)), bundle)
            if python != sys.executable:
                os.execv(python, [python, *sys.argv])
    except packages.InstallError as error:
        reply(None, error)
    with ThreadPoolExecutor(16) as pool, contextlib.suppress(ConnectionError):
        for line in controller.makefile("rb"):
            pool.submit(serve, *json.loads(line))
