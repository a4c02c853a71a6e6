"""A transfer in a process of its own, so that no driver is loaded into the kernel."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from ..boot import command_for
from .downloads import download
from .errors import StorageError
from .location import Location
from .parallel import Progress, Transferred
from .uploads import upload

_SECONDS_TO_TIDY = 5


def upload_apart(path: Path, location: Location, progress: Progress) -> Transferred:
    return _run("upload", location, str(path), progress)


def download_apart(location: Location, folder: Path | None, progress: Progress) -> Transferred:
    """Overwrites nothing. With no `folder`, what arrives here has the name that it has in the store."""
    return _run("download", location, str(folder or ""), progress)


def _run(verb: str, location: Location, path: str, progress: Progress) -> Transferred:
    command = command_for(__name__, verb, location.uri, path)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True) as helper:
            if result := _follow(helper, progress):
                return result
        log.seek(0)
        last_words = "".join(log.read().strip().splitlines()[-1:]) or "it was killed"
    raise StorageError(f"The {verb} broke off: {last_words}. Run it again to go on.", permanent=False)


def _follow(helper: subprocess.Popen[bytes], progress: Progress) -> Transferred | None:
    assert helper.stdin and helper.stdout
    try:
        for message in map(json.loads, helper.stdout):
            if "error" in message:
                raise StorageError(message["error"], permanent=message["permanent"])
            if "result" in message:
                return Transferred(**message["result"])
            progress(*message["progress"])
    finally:
        helper.stdin.close()
        try:
            helper.wait(_SECONDS_TO_TIDY)
        except subprocess.TimeoutExpired:
            helper.kill()
            helper.wait()  # after an interrupt, `Popen` waits only a moment
    return None


def main(verb: str, uri: str, path: str) -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # drivers may print
    _interrupt_when_input_ends()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError), open(replies, "w") as stream:
        _serve(verb, Location(uri), path, lambda **said: print(json.dumps(said), file=stream, flush=True))


def _serve(verb: str, location: Location, path: str, reply: Callable[..., None]) -> None:
    def progress(done: int, total: int) -> None:
        reply(progress=[done, total])

    try:
        if verb == "upload":
            reply(result=vars(upload(path, location, progress)))
        else:
            reply(result=vars(download(location, _target(location, path), progress, overwrite=False)))
    except StorageError as error:
        reply(error=str(error), permanent=error.permanent)


def _target(location: Location, folder: str) -> Path:
    name = location.bucket if location.name in (".", "..") else location.name
    if folder and not location.is_object():
        return Path(folder)
    return Path(folder, name)


def _interrupt_when_input_ends() -> None:
    """It ends when the caller is interrupted, and also when it dies."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=watch, daemon=True).start()
