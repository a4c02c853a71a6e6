"""Opens an RPC connection to a Dask scheduler or worker, and creates one of our service objects there.

That object's code is sent as text, so the server may have another Python, and needs no jupyter-dtrain.
The object is not registered in the server, not even in `sys.modules`, and ends with the connection.
Modules sent as text may import each other as `from .name import …`, and otherwise only the standard
library and Dask. They can't define a dataclass, which would look its module up in `sys.modules`.
"""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import inspect
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

Sources = dict[str, str]  # source text, by module name

_PROTOCOL = 4
_SECONDS_TO_ACCEPT = 60
_SENT: Sources = {}  # the sources that came with this module, if it was itself sent as text


class RpcError(Exception):
    """Raised when the call arrived, and raised an error in the server."""


class Forbidden(Exception):
    """Raised when the server is set to run no client's code."""


class Expression:
    """Unpickles, in any Python, as the value of an expression."""

    def __init__(self, text: str, **names: Any) -> None:
        self._text, self._names = text, names

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (self._text, self._names)


# `module(sources, name)` as an expression, for a process that has nothing of ours yet.
LOAD = "(lambda own: exec(sources['rpc'], own) or own['module'](sources, name))({})"
_INSTALL = f"lambda sources, name, *more, dask_worker: {LOAD}.install(dask_worker, sources, *more)"


class RpcConnection:
    def __init__(self, comm: Any) -> None:
        self._comm, self._lock = comm, asyncio.Lock()

    @classmethod
    async def open(
        cls, address: str, connection: dict[str, Any], factory: str, *arguments: Any, worker: bool = False
    ) -> RpcConnection:
        """Connects, and creates the service. `factory`, as module:Class, gets the server and `arguments`."""
        from distributed.comm import connect

        comm = await connect(address, **connection)
        comm.allow_offload = False  # Dask's offload thread is gone by the time exit handlers run
        operation = f"dtrain-{os.urandom(8).hex()}"
        setup = (sources_of(factory.partition(":")[0]), "rpc", operation, factory, arguments)
        try:
            code = {"function": _dumps(Expression(_INSTALL)), "args": _dumps(setup)}
            await comm.write({"op": "run" if worker else "run_function", **code})
            reply = await comm.read()
            if not reply or reply["status"] != "OK":
                text = reply["exception_text"] if reply else "it has no such operation"
                raise (Forbidden if re.search("disallowed|pickle|no such op", text) else RpcError)(text)
            await comm.write({"op": operation, "reply": False})
        except BaseException:
            comm.abort()
            raise
        return cls(comm)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the service. Raises `OSError` once the connection is broken."""
        async with self._lock:
            try:
                await self._comm.write(_dumps((method, arguments)))
                problem, value = pickle.loads(await self._comm.read())
            except BaseException:
                self.abort()  # or the next call would get this one's answer
                raise
        if problem:
            raise RpcError(problem)
        return value

    def abort(self) -> None:
        self._comm.abort()


def install(server: Any, sources: Sources, operation: str, factory: str, arguments: tuple[Any, ...]) -> None:
    """Creates the service in the server. The caller's next message attaches its connection to the service."""
    name, _, class_name = factory.partition(":")
    service = getattr(module(sources, name), class_name)(server, *arguments)

    async def accept(comm: Any) -> None:
        del server.handlers[operation]
        with contextlib.suppress(OSError):
            await _serve(comm, service)

    server.handlers[operation] = accept
    asyncio.get_running_loop().call_later(_SECONDS_TO_ACCEPT, server.handlers.pop, operation, None)


async def _serve(comm: Any, service: Any) -> None:
    """Answers calls. Coroutines run on the server's event loop, and blocking methods in a thread."""
    thread = ThreadPoolExecutor(1, "dtrain")

    async def run(method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            function = getattr(service, method)
            if inspect.iscoroutinefunction(function):
                return "", await function(*arguments)
            return "", await asyncio.wrap_future(thread.submit(function, *arguments))
        except Exception as error:  # Dask would log it with the arguments, which may be secrets
            return str(error) or type(error).__name__, None

    try:
        while True:
            await comm.write(_dumps(await run(*pickle.loads(await comm.read()))))
    finally:
        await run("close", ())
        thread.shutdown(wait=False)


def sources_of(name: str) -> Sources:
    """Returns the text of a module, and of all that it imports or names as a factory."""
    found: Sources = {}
    wanted = ["rpc", name]
    while wanted:
        if (each := wanted.pop()) not in found:
            found[each] = _SENT.get(each) or (Path(__file__).parent / f"{each}.py").read_text("utf-8")
            for dots, module, member in re.findall(r"^from (\.+)([\w.]*) import (\w+)", found[each], re.M):
                wanted.append(_resolve(each, len(dots), module or member))
            wanted += re.findall(r'"([a-z_/]+):[A-Z]\w+"', found[each])
    return found


def _resolve(importer: str, level: int, name: str) -> str:
    """Returns the path, from this folder, of the module that a relative import names."""
    return os.path.normpath(os.path.join(importer, *[".."] * level, *name.split(".")))


def module(sources: Sources, name: str) -> Any:
    """Loads a module from `sources`, where its relative imports are found too."""
    loaded: dict[str, ModuleType] = {}

    def load(name: str) -> ModuleType:
        if name not in loaded:
            loaded[name] = ModuleType(f"dtrain.{name}")
            namespace = vars(loaded[name])
            namespace["__builtins__"] = {**vars(builtins), "__import__": find}
            exec(compile(sources[name], f"<dtrain {name}>", "exec"), namespace)
            namespace["_SENT"] = sources
        return loaded[name]

    def find(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level:
            return builtins.__import__(name, globals, locals, fromlist)
        importer = globals["__name__"].removeprefix("dtrain.")
        if name:
            return load(_resolve(importer, level, name))
        return type("package", (), {each: load(_resolve(importer, level, each)) for each in fromlist})

    return load(name)


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, _PROTOCOL)
