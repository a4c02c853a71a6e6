"""Calls one function in a short-lived process, and relays its progress, result or error.

Cloud SDKs and storage drivers are slow to import and change process-wide state, so they stay out of the
kernel. The arguments are pickled. Replies are lines of JSON, because the Jupyter server makes such calls too,
and it unpickles nothing. The helper stops when its standard input closes, so it never outlives its caller.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Self

from ..boot import command_for
from ..errors import DTrainError, Refused
from ..runtime.protocol.launch import with_tuples
from ..wording import last_line

_SECONDS_TO_CLEAN_UP = 5


class HelperProcess:
    """Starts a module whose `main` calls `serve`. Leaving the `with` block stops the process."""

    def __init__(self, module: str, python: str = "") -> None:
        self._log, pipe = tempfile.TemporaryFile("w+", errors="replace"), subprocess.PIPE  # noqa: SIM115
        command = command_for(module, python=python)
        try:
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True
            )
        except OSError as error:
            self._log.close()
            raise DTrainError(
                f"The backend's Python, {command[0]}, can't be run: {error.strerror}."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._process.stdin
        with self._log, self._process as process:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_CLEAN_UP)
            process.kill()
            process.wait()  # after an interrupt, `Popen` itself waits only a moment

    def call(
        self,
        *arguments: object,
        on_crash: str,
        progress: Callable[..., object] | None = None,
        error_type: type[DTrainError] = DTrainError,
        classes: Sequence[type] = (),
        timeout: float | None = None,
    ) -> Any:
        """Returns the result of the served function, in which only the dataclasses in `classes` are rebuilt.

        A `Refused` in the helper is raised here as such, and our other errors as `error_type`. If the helper
        crashes, the error's message is `on_crash`, with the last line of its log in place of `{}`.
        """
        process, known = self._process, {each.__name__: each for each in classes}
        assert process.stdin and process.stdout

        def decode(fields: dict[str, Any]) -> Any:
            kind = known.get(fields.pop("$class", None))
            return kind(**with_tuples(fields)) if kind else fields

        timer, started = threading.Timer(timeout or threading.TIMEOUT_MAX, process.kill), time.monotonic()
        timer.daemon = True
        timer.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                pickle.dump(arguments, process.stdin)
                process.stdin.flush()
            for line in process.stdout:
                if not (line.startswith(b'["') and line.endswith(b"\n")):
                    continue  # skips what an import printed, and a reply that a kill cut short
                kind, content = json.loads(line, object_hook=decode)
                if kind == "result":
                    return content
                if kind != "progress":
                    raise (Refused if kind == "refused" else error_type)(content)
                if progress:
                    progress(*content)
        finally:
            timer.cancel()
        if timeout and time.monotonic() - started >= timeout:
            raise error_type(
                f"The backend gave no answer within {timeout:g} s. Check that this machine can reach it."
            )
        self._log.seek(0)
        raise error_type(on_crash.format(last_line(self._log.read()) or "it was killed"))


def serve(function: Callable[..., object]) -> None:
    """Calls `function` in the helper, with the caller's arguments and a progress callback, then exits."""
    with open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what SDKs and drivers print must not mix with the replies

        def reply(kind: str, content: object) -> None:
            line = json.dumps([kind, content], default=lambda it: {"$class": type(it).__name__, **vars(it)})
            replies.write(f"\n{line}\n".encode())  # in one write, since several threads may report progress
            replies.flush()

        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            arguments = pickle.load(sys.stdin.buffer)
            threading.Thread(target=_stop_when_input_closes, daemon=True).start()
            reply("result", function(*arguments, lambda *values: reply("progress", values)))
        except DTrainError as error:
            reply("refused" if isinstance(error, Refused) else "error", str(error))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)  # without waiting for threads that are still uploading


def _stop_when_input_closes() -> None:
    """Waits for stdin to close, then sends SIGTERM: the function cleans up, and children (`docker`) end."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(_SECONDS_TO_CLEAN_UP)
    os._exit(0)
