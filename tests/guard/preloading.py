"""Runs followers, backend calls and Ray's workers as forks of a server that has imported their slow SDK.

The process that was started sends its command, environment, folder and open files to the server, whose fork
does the work. The first process stays until that ends, so a search by command line still finds it.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib.util
import marshal
import os
import runpy
import select
import signal
import socket
import sys

_MAX_FILES = 64
# What to import for each script by which a raylet starts a worker. The worker itself must import Ray, whose
# native code reads the job's id as it loads. So it gets only the libraries that Ray imports.
_RAY_SCRIPTS = {
    "setup_worker.py": ("ray",),
    "default_worker.py": (
        *("aiohttp.web", "click", "filelock", "jsonschema", "msgpack", "pyarrow", "requests", "tqdm.auto"),
        *("google.protobuf.internal.builder", "google.protobuf.json_format", "uvloop", "wcwidth", "yaml"),
        *("pydantic.main", "pydantic.type_adapter", "pydantic.v1"),
    ),
}


def hand_over(address, detach=False):
    """Sends this process's work to the server, and never returns. With `detach`, a child waits instead."""
    numbers = [number for number in map(int, os.listdir("/dev/fd")) if _is_inherited(number)]
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"."], numbers)
    command = sys.orig_argv[-len(sys.argv) :]  # the code or the script, and its arguments
    server.sendall(marshal.dumps((numbers, command, os.getcwd(), dict(os.environ))))
    server.shutdown(socket.SHUT_WR)
    if detach:
        for number in numbers:  # or a lock would outlast a killed follower
            os.close(number)
        if os.fork():
            os._exit(0)
    if replacement := server.makefile("rb").read():
        os.execvpe(*marshal.loads(replacement))
    os._exit(0)


def serve(descriptor, *modules):
    """Runs each client's `python -c` in a fork. Returns only in a fork whose work is done."""
    _, (code, *sys.argv[1:]) = _fork_for_each(socket.socket(fileno=int(descriptor)), modules)
    exec(code, {"__name__": "__main__"})


def join_ray_node(folder):
    """Hands a Ray worker over to its node's server, or starts the servers if this is the node's agent."""
    script = os.path.basename(sys.argv[0])
    if script in _RAY_SCRIPTS and os.path.exists(f"{folder}/{script}.socket"):
        hand_over(f"{folder}/{script}.socket")
    # From here a server descends from the raylet, as workers must, and is killed with the node.
    if sys.argv[0].endswith("/runtime_env/agent/main.py"):
        for script in _RAY_SCRIPTS:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(draft := f"{folder}/draft.socket")
                listener.listen()
                listener.set_inheritable(True)
                code = f"import preloading; preloading.serve_ray({listener.fileno()}, {script!r})"
                os.posix_spawn(sys.executable, [sys.executable, "-P", "-c", code], os.environ)
                os.rename(draft, f"{folder}/{script}.socket")


def serve_ray(descriptor, script):
    """Runs the script for each client, in a fork. Returns only in a fork whose work is done."""
    listener, own_paths = socket.socket(fileno=descriptor), _python_path()
    select.select([listener], [], [])  # some nodes never run the script
    installed = [name for name in _RAY_SCRIPTS[script] if importlib.util.find_spec(name.partition(".")[0])]
    connection, sys.argv[:] = _fork_for_each(listener, installed)

    def exec_in_client(file, args):
        with open(connection, "wb") as stream:
            marshal.dump((file, args, dict(os.environ)), stream)
        os._exit(0)

    if script == "setup_worker.py":  # what it starts must be a child of the raylet
        os.execvp = exec_in_client
    sys.path[:0] = [os.path.dirname(sys.argv[0]), *(path for path in _python_path() if path not in own_paths)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _python_path():
    return os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _fork_for_each(listener, modules):
    """Imports the modules, and forks for each connection. Returns in each fork, as `_take_over` does."""
    atexit.register(_exit_at_once)  # registered first, so that it runs last
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with listener:
        while True:
            client, _ = listener.accept()
            if not os.fork():
                break
            client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    return _take_over(client)


def _exit_at_once():
    """Skips freeing the modules, for which a fork would first copy their memory. Nobody reads its status."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)


def _take_over(client):
    """Takes on the client's files, folder and environment. Returns the connection and the command."""
    with client, client.makefile("rb") as stream:
        _, received, _, _ = socket.recv_fds(client, 1, _MAX_FILES)
        numbers, command, folder, environment = marshal.loads(stream.read())
        # Move them above the client's numbers, so that no dup2 overwrites one. The connection stays open.
        connection, *copies = (
            fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for each in (client, *received)
        )
    for descriptor in received:
        os.close(descriptor)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return connection, command


def _is_inherited(descriptor):
    try:
        return os.get_inheritable(descriptor)
    except OSError:  # the descriptor that listed /dev/fd is closed by now
        return False
