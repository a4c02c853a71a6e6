"""Reduces loggers with their levels and handlers. Pickle alone sends only the name."""

from __future__ import annotations

import sys
from typing import Any

from ..introspection import importable
from ..rebasing import path_under
from ..reduction import RECEIVER, Receiver, Reduction, look_up, then
from ..sender import Sender

_QUEUE_ATTRIBUTES = ("_queue", "_confirmation", "_thread", "_multiprocessing")


def reduce_logger(sender: Sender, logger: Any) -> Reduction:
    logging = sys.modules["logging"]
    handlers = [handler for handler in logger.handlers if _is_the_users(handler, sender)]
    filters = [each for each in logger.filters if not importable(getattr(each, "__module__", None))]
    name = None if logger is logging.root else logger.name
    state = logger.level, logger.propagate, logger.disabled, handlers, filters
    return then(logging.getLogger, (name,), _configure, (RECEIVER, state))


def reduce_handler(sender: Sender, handler: Any) -> Reduction:
    """Sends a handler. Its file is reopened at the first record, for appending, since ranks share it."""
    state = {name: value for name, value in vars(handler).items() if name not in ("lock", "flush")}
    if "baseFilename" in state:
        state.update(stream=None, mode="a")
        if state["encoding"] == "locale":  # Python 3.9 has no name for the default
            state["encoding"] = None
    elif "stream" in state and _is_console(state["stream"]):
        state["stream"] = sys.stdout if state["stream"] in (sys.stdout, sys.__stdout__) else sys.stderr
    return _new_handler, (type(handler),), state


def _is_the_users(handler: Any, sender: Sender) -> bool:
    """Returns whether the user added the handler. A library adds its own again when it is imported."""
    module = type(handler).__module__
    if module.startswith("logging") and hasattr(handler, "baseFilename"):
        return path_under(handler.baseFilename, sender.workdir) is not None
    return module == "__main__" or (module == "logging" and hasattr(handler, "stream"))


def _is_console(stream: Any) -> bool:
    return stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) or hasattr(stream, "pub_thread")


def _new_handler(cls: Any) -> Any:
    handler = object.__new__(cls)
    look_up("logging", "Handler").__init__(handler)
    return handler


def _configure(logger: Any, sent: tuple[Receiver, tuple[Any, ...]]) -> None:
    receiver, state = sent
    if not receiver.changes_modules:
        return
    level, logger.propagate, logger.disabled, handlers, filters = state
    logger.setLevel(level)
    add_handlers(logger, handlers)
    logger.filters = logger.filters or filters


def add_handlers(logger: Any, handlers: list[Any]) -> None:
    """Adds the handlers to the logger, except those whose destination it already writes to."""
    present = set(map(_destination, logger.handlers))
    logger.handlers += [handler for handler in handlers if _destination(handler) not in present]


def _destination(handler: Any) -> object:
    return type(handler), getattr(handler, "baseFilename", None)


# loguru


def reduce_loguru_core(sender: Sender, core: Any) -> Reduction:
    """Copies the sinks, levels and context of loguru's global logger to the receiver's global logger."""
    if core is not sys.modules["loguru"].logger._core:
        return NotImplemented
    state = {name: value for name, value in core.__getstate__().items() if value is not None}
    return then(look_up, ("loguru", "logger._core"), _configure_loguru, (RECEIVER, state))


def reduce_loguru_handler(sender: Sender, handler: Any) -> Reduction:
    """Sends a handler without its queue and thread, so that it writes at once."""
    state = {
        key: None if key.startswith(_QUEUE_ATTRIBUTES) else it for key, it in handler.__getstate__().items()
    }
    return object.__new__, (type(handler),), {**state, "_sink": handler._sink, "_enqueue": False}


def reduce_loguru_file(sender: Sender, sink: Any) -> Reduction:
    """Sends a file sink. It is reopened at the first record, for appending, since ranks share it."""
    state = {**vars(sink), "_file": None, "_file_path": None}
    if sink._file_path:
        state["_kwargs"] = {**sink._kwargs, "mode": "a"}
    if sink._file_path and not sink._rotation_function:  # the file's name may contain the time
        state["_path"] = sink._file_path.replace("{", "{{").replace("}", "}}")
    return object.__new__, (type(sink),), state


def _configure_loguru(core: Any, sent: tuple[Receiver, dict[str, Any]]) -> None:
    if sent[0].changes_modules:
        vars(core).update(sent[1])
