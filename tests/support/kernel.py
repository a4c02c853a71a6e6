"""Drives a real kernel as a front end would."""

import ast
import os
import queue
import re
import signal
import sys
import textwrap
import time
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from tests.support.jobs import until

SET_UP = "%load_ext jupyter_dtrain\nimport jupyter_dtrain as dtrain"


@dataclass
class Output:
    stdout: str = ""
    stderr: str = ""
    error: str = ""  # the traceback as it is shown, without colours
    value: str | None = None
    displays: dict = field(default_factory=dict)  # the latest bundle of each display id
    done: bool = False

    @property
    def card(self):
        return list(self.displays.values())[-1]


class _Manager(KernelManager):
    python = sys.executable

    @property
    def kernel_spec(self):
        argv = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


class Kernel:
    def __init__(self, folder, *, headless=False, python=sys.executable, set_up=SET_UP):
        self._headless, self._outputs = headless, {}
        # Unix sockets, since kernels that start together can race for a port.
        sockets = os.path.join(os.environ.get("TMPDIR", "/tmp"), f"kernel-{os.urandom(4).hex()}")
        self._manager = _Manager(transport="ipc", ip=sockets)
        self._manager.python = python
        self._manager.start_kernel(cwd=str(folder))
        self._client = self._manager.client()
        self._client.start_channels()
        until(self._is_ready)
        self.run(set_up)

    def _is_ready(self):
        """Returns whether output arrives yet. `wait_for_ready` would also wait for silence, which is slow."""
        assert self._manager.is_alive(), "the kernel died as it started"
        self._client.kernel_info()
        try:
            return self._client.get_iopub_msg(timeout=0.1)
        except queue.Empty:
            return False

    def start(self, code, cell_id=None, verbatim=False):
        """Sends a cell, and returns its output, which fills as messages are read."""
        code = code if verbatim else textwrap.dedent(code).strip("\n")
        content = {"code": code, "silent": False, "store_history": True}
        content |= {"allow_stdin": not self._headless, "stop_on_error": False}
        message = self._client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self._client.shell_channel.send(message)
        return self._outputs.setdefault(message["header"]["msg_id"], Output())

    def attempt(self, code, cell_id=None, verbatim=False):
        """Runs a cell that may fail, and returns its output."""
        output = self.start(code, cell_id, verbatim)
        self.read_until(lambda: output.done)
        return output

    def run(self, code, cell_id=None):
        output = self.attempt(code, cell_id)
        assert not output.error, output.error
        return output

    def error_of(self, code, cell_id=None):
        output = self.attempt(code, cell_id)
        assert output.error, f"it did not fail: {output}"
        return output.error

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").stdout)

    def read_until(self, condition, timeout=200):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, (
                f"timed out; the last cell has {list(self._outputs.values())[-1]}"
            )
            try:
                self._receive(self._client.get_iopub_msg(timeout=0.1))
            except queue.Empty:
                continue

    def interrupt(self):
        self._manager.interrupt_kernel()

    def kill(self):
        os.killpg(self._manager.provisioner.pid, signal.SIGKILL)

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def _receive(self, message):
        kind, content = message["msg_type"], message["content"]
        output = self._outputs.get(message["parent_header"].get("msg_id"), Output())
        display_id = content.get("transient", {}).get("display_id")
        if kind == "stream":
            setattr(output, content["name"], getattr(output, content["name"]) + content["text"])
        elif kind == "error":
            output.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
        elif kind == "execute_result":
            output.value = content["data"]["text/plain"]
        elif kind == "display_data":
            output.displays[display_id] = content["data"]
        elif kind == "update_display_data":
            for shown in self._outputs.values():
                if display_id in shown.displays:
                    shown.displays[display_id] = content["data"]
        elif kind == "status" and content["execution_state"] == "idle":
            output.done = True

    def complete(self, code):
        request = self._client.complete(code)
        while (reply := self._client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request:
            pass
        content = reply["content"]
        return [code[: content["cursor_start"]] + match for match in content["matches"]]
