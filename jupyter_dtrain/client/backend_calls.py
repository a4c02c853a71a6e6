"""Backend calls outside a job's life, such as `delete` and `doctor`, made in a short-lived process.

SDKs are slow to import and change process-wide state, so they stay out of the kernel. Answers come as JSON,
since the Jupyter server calls too, and it unpickles nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

from .. import backends
from ..backends.base import Check, Cluster, ProgressFn
from ..boot import command_for
from ..errors import DTrainError, Refused
from ..runtime.protocol.launch import with_tuples
from ..store import credentials
from ..store.attempts import AttemptFolder

_CLASSES = {each.__name__: each for each in (Check, Cluster)}
_ERRORS = {"refused": Refused, "error": DTrainError}
# In seconds. These only ask, so ending one leaves nothing half done. The others take as long as their work.
_PATIENCE = dict.fromkeys(("diagnose", "discover", "clusters"), 300.0)


def for_attempt(attempt: AttemptFolder, method: str, *arguments: Any) -> Any:
    record = attempt.job.record
    where = (record.backend_class, record.options)
    return call(*where, method, attempt.paths, attempt.request, *arguments, python=record.python)


def call(
    backend_class: str,
    options: Mapping[str, Any],
    method: str,
    *arguments: Any,
    progress: ProgressFn | None = None,
    python: str = "",
) -> Any:
    """With `progress`, the method gets one as its last argument. `python` is one that has the SDK."""
    backend = (backend_class, options, credentials.at_hand(backend_class, options))
    if backends.is_here(backend_class) and not backends.load(backend_class).remote:
        return _invoke(backends.create(*backend), method, *arguments, *filter(None, [progress]))
    command = command_for(__name__, python=python if os.path.exists(python) else "")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with _start(command, log) as helper, _in_time(helper, _PATIENCE.get(method)):
            assert helper.stdin and helper.stdout
            with contextlib.suppress(BrokenPipeError), contextlib.closing(helper.stdin):
                pickle.dump((backend, method, arguments, bool(progress)), helper.stdin)
                helper.stdin.flush()
                while helper.stdout.peek(1).startswith(b"["):  # type: ignore[attr-defined]
                    kind, content = json.loads(helper.stdout.readline(), object_hook=_decode)
                    if kind in _ERRORS:
                        raise _ERRORS[kind](content)
                    if kind == "answer":
                        return content
                    if progress:
                        progress(content)
                if helper.stdout.read(1):
                    raise DTrainError(f"{command[0]} has an older jupyter-dtrain. Upgrade it there.")
        log.seek(0)
        last_words = "".join(log.read().strip().splitlines()[-1:]) or "it was killed"
    raise DTrainError(f"The backend could not {method.replace('_', ' ')}: {last_words}")


def _invoke(backend: object, method: str, *arguments: Any) -> Any:
    """Calls the method. Returns None if it belongs to an optional protocol that the backend lacks."""
    return getattr(backend, method)(*arguments) if hasattr(backend, method) else None


def _start(command: list[str], log: IO[str]) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True)
    except OSError as error:
        raise DTrainError(f"The backend's Python, {command[0]}, can't be run: {error.strerror}.") from None


@contextlib.contextmanager
def _in_time(helper: subprocess.Popen[bytes], seconds: float | None) -> Iterator[None]:
    left, overdue = threading.Event(), threading.Event()

    def watch() -> None:
        if not left.wait(seconds):
            overdue.set()
            helper.kill()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        left.set()
    if overdue.is_set():
        raise DTrainError(
            f"The backend gave no answer within {seconds:g} s. Check that this machine can reach it."
        )


def _send(pipe: IO[bytes], kind: str, content: object) -> None:
    message = json.dumps([kind, content], default=lambda each: {"$class": type(each).__name__, **vars(each)})
    pipe.write(f"{message}\n".encode())
    pipe.flush()


def _decode(fields: dict[str, Any]) -> Any:
    known = _CLASSES.get(fields.pop("$class", None))
    return known(**with_tuples(fields)) if known else fields


def _end_with_caller() -> None:
    os.read(0, 1)  # the caller says no more, so this returns only when it has its answer, or is interrupted
    os._exit(0)


def main() -> None:
    with open(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # SDKs print
        backend, method, arguments, talks = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_caller, daemon=True).start()
        progress = [lambda text: _send(reply, "news", text)] if talks else []
        try:
            _send(reply, "answer", _invoke(backends.create(*backend), method, *arguments, *progress))
        except DTrainError as error:
            _send(reply, "refused" if isinstance(error, Refused) else "error", str(error))
