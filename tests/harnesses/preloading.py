"""Saves each follower and backend call from importing its SDK. See tests/guard/preloading.py."""

import os
import socket
import subprocess
import sys
import tempfile

import pytest

_VARIABLE = "TESTS_PRELOADED_PYTHON"
_ALWAYS = ("jupyter_dtrain.follower.main", "jupyter_dtrain.client.backend_calls")
_SERVE = "import sys, preloading; preloading.serve(*sys.argv[1:])"


@pytest.fixture(scope="session")
def _preloaded_python():
    """Yields a function that returns the address of a server with the given modules, starting it once."""
    environment, servers = dict(os.environ), {}  # before any test's own variables

    def address_for(modules):
        if modules not in servers:
            address = os.path.join(folder, str(len(servers)))
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"{address}.socket")  # a follower inherits no variable that names a socket
                listener.listen()
                command = [sys.executable, "-P", "-c", _SERVE, str(listener.fileno()), *_ALWAYS, *modules]
                options = {"env": environment, "cwd": folder, "stdin": subprocess.DEVNULL}
                servers[modules] = address, subprocess.Popen(command, pass_fds=[listener.fileno()], **options)
        address, server = servers[modules]
        assert server.poll() is None, f"{modules} could not be imported"
        return address

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, since it holds sockets
        yield address_for
        for _, server in servers.values():
            server.kill()
            server.wait()


@pytest.fixture
def preload(request, _preloaded_python, monkeypatch):
    """Returns a function that preloads the given modules, unless the test is marked `not_preloaded`."""

    def preload(*modules):
        if not request.node.get_closest_marker("not_preloaded"):
            monkeypatch.setenv(_VARIABLE, _preloaded_python(modules))

    return preload
