"""Runs functions on distributed ranks that are forked from one Python, so that torch is imported once."""

import contextlib
import functools
import importlib
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

_SECONDS = 200


class ForkServer:
    """Runs the Python that ranks are forked from. It and they end when this process closes their pipes."""

    def __init__(self):
        command = [sys.executable, "-c", f"import {__name__} as module; module._fork_on_request()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parents[2])

    def fork(self, *request):
        """Returns a new rank's pid and connection."""
        with multiprocessing.connection.Listener() as listener:
            pickle.dump((listener.address, *request), self._process.stdin)
            self._process.stdin.flush()
            pipe = listener.accept()
        return pipe.recv(), pipe

    def close(self):
        self._process.communicate()


class ForkedRanks:
    """Keeps `size` ranks for many functions. With a size of 1, it is a plain process, as a kernel is."""

    def __init__(self, server, size, imports=()):
        self.size, self._server, self._imports, self._ranks = size, server, imports, []

    def run(self, function, *args):
        """Returns each rank's value and reports of splits. Raises with the first error of any rank."""
        if not self._ranks:
            self._start()
        for _, pipe in self._ranks:
            pipe.send((function, args))
        answers, waiting = {}, [pipe for _, pipe in self._ranks]
        while ready := multiprocessing.connection.wait(set(waiting) - set(answers), _SECONDS):
            answers.update({pipe: pickle.loads(pipe.recv_bytes()) for pipe in ready})
            if len(answers) == self.size or any(isinstance(each, str) for each in answers.values()):
                break
        errors = [each for each in answers.values() if isinstance(each, str)]
        if errors or len(answers) < self.size:
            self.close()
            raise RankError(errors[0] if errors else "The ranks hang.")
        return [answers[pipe] for pipe in waiting]

    def close(self):
        while self._ranks:
            pid, pipe = self._ranks.pop()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            pipe.close()

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        self._ranks = [self._server.fork(self._imports, rank, self.size, port) for rank in range(self.size)]


class RankError(Exception):
    pass


def named(module, function):
    """Returns a function of a module in this folder, without importing that module, and torch, here."""
    return functools.partial(_call, module, function)


def _call(module, function, *args):
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*args)


def _fork_on_request():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin.buffer.peek():
        address, imports, *place = pickle.load(sys.stdin.buffer)
        for name in ("numpy", "torch", "torch._dynamo", *imports):
            importlib.import_module(name)
        if not os.fork():
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                pipe = multiprocessing.connection.Client(address)
                pipe.send(os.getpid())
                _serve(pipe, *place)
            finally:
                os._exit(0)
    os._exit(0)


def _serve(pipe, rank, size, port):
    import random

    import numpy
    import torch

    from jupyter_dtrain.runtime.distribute import state
    from jupyter_dtrain.runtime.distribute.split import calls, progress

    os.environ.update(DTRAIN_RANK=str(rank), DTRAIN_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    reports = {}
    progress._report = lambda name, is_training, shares, reason: reports.setdefault(
        (name, is_training, reason), list(shares)
    )
    if size > 1:
        state.start()
        calls.patch()
    while True:
        function, args = pipe.recv()
        torch.set_default_dtype(torch.float64)
        for seed in (torch.manual_seed, numpy.random.seed, random.seed):
            seed(0)
        reports.clear()
        try:
            pipe.send_bytes(pickle.dumps((_plain(function(*args)), reports)))
        except BaseException:
            pipe.send_bytes(pickle.dumps(traceback.format_exc()))


def _plain(value):
    """Returns a value as NumPy arrays, so that the tests' own process needs no torch."""
    import torch

    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().double().cpu().numpy()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, (list, tuple)) else value
