"""Runs followers and backend calls as forks of a server that has already imported their slow SDK.

The process that the product starts sends its command, environment, folder and open files to the server, whose
fork does the work. The first process stays until that ends, so a search by command line still finds it.
"""

import fcntl
import gc
import importlib
import marshal
import os
import signal
import socket
import sys

_MAX_FILES = 64


def hand_over(address):
    """Sends this process's work to the server, and never returns."""
    numbers = [number for number in map(int, os.listdir("/dev/fd")) if _is_inherited(number)]
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"."], numbers)
    command = sys.orig_argv[sys.orig_argv.index("-c") + 1 :]
    server.sendall(marshal.dumps((numbers, command, os.getcwd(), dict(os.environ))))
    server.shutdown(socket.SHUT_WR)
    for number in numbers:  # or a lock would outlast a killed follower
        os.close(number)
    if not os.fork():
        server.recv(1)
    os._exit(0)


def serve(descriptor, *modules):
    """Imports the modules, and then forks for each connection. Returns only in a fork whose work is done."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=int(descriptor)) as listener:
        while True:
            client, _ = listener.accept()
            if not os.fork():
                break
            client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    code, *sys.argv[1:] = _take_over(client)
    exec(code, {"__name__": "__main__"})


def _take_over(client):
    """Gives this process the client's files, folder and environment, and returns the client's command."""
    with client, client.makefile("rb") as stream:
        _, received, _, _ = socket.recv_fds(client, 1, _MAX_FILES)
        numbers, command, folder, environment = marshal.loads(stream.read())
        # Move them above the client's numbers, so that no dup2 overwrites one. The connection stays open.
        _, *copies = (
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
    return command


def _is_inherited(descriptor):
    try:
        return os.get_inheritable(descriptor)
    except OSError:  # the descriptor that listed /dev/fd is closed by now
        return False
