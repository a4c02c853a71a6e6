"""One run of one replica's container, as a process group."""

import collections
import os
import signal
import subprocess
import threading
import uuid
from contextlib import suppress

import psutil

from .logs import MAX_ENTRY

MARK = "STAND_IN_CONTAINER"


class Replica:
    """Runs one container. `prepare()` returns it, and `log(text, severity)` takes its output."""

    def __init__(self, prepare, log):
        self.up, self.status, self.reason = False, None, "Error"
        self.last_errors = collections.deque(maxlen=20)
        self._prepare, self._log, self._mark = prepare, log, uuid.uuid4().hex
        self._lock, self._process, self._stopped = threading.Lock(), None, False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def terminate(self):
        """Sends SIGTERM to the first process only, as a container's runtime does."""
        with self._lock:
            self._stopped = True
            if self._process:
                self._process.terminate()

    def kill(self):
        with self._lock:
            self._stopped = True
            if self._process:
                self._kill_all()

    def wait(self):
        self._thread.join(30)

    def _run(self):
        try:
            container = self._prepare()
            for command in container.commands:
                if status := self._execute(command, container):
                    break
        except Exception as error:  # whatever keeps a container from starting
            self._log(f"failed to create the container's task: {error}", "ERROR")
            self.reason, status = "StartError", 128
        self.status = status

    def _execute(self, command, container):
        if not command:
            raise ValueError("no command specified")
        with self._lock:
            if self._stopped:
                return 128 + signal.SIGKILL
            process = self._process = subprocess.Popen(
                command,
                env={**container.environment, MARK: self._mark},
                cwd=container.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self.up = True
        readers = [
            threading.Thread(target=self._forward, args=each, daemon=True)
            for each in [(process.stdout, "INFO"), (process.stderr, "ERROR")]
        ]
        for reader in readers:
            reader.start()
        status = process.wait()
        with self._lock:
            self._kill_all()
            self._process = None
        for reader in readers:
            reader.join(5)
        return status if status >= 0 else 128 - status

    def _forward(self, pipe, severity):
        with pipe:
            while line := pipe.readline(MAX_ENTRY):
                text = line.decode(errors="replace").removesuffix("\n")
                self._log(text, severity)
                if severity == "ERROR":
                    self.last_errors.append(text[:200])

    def _kill_all(self):
        """Kills all the container's processes, even those in a session of their own."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get(MARK) == self._mark:
                    process.kill()
