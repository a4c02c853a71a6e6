"""Finds what a job's code has set in its process and its libraries, and sets the same in the kernel."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..protocol.environment import (
    belongs_to_kernel,
    belongs_to_machine,
    belongs_to_rank,
    looks_secret,
    points_to_process,
    set_by_library,
)
from ..system.import_hooks import when_imported
from ..system.module_locations import is_local

SETTINGS = "<settings>"  # the name under which a job's results hold the changed settings
_FRONT_END_OPTIONS = ("backend", "backend_fallback", "interactive")

Values = dict[str, Any]


class _Table(NamedTuple):
    """Describes how to read and write one library's settings."""

    library: str
    read: Callable[[Any], Values]
    write: Callable[[Any, str, Any], object]  # the value is None for a key that is gone


class ProcessSettings:
    def __init__(self, tables: Iterable[str]) -> None:
        """Records the settings in each named table, now or as soon as its library is imported."""
        self._before: dict[str, dict[str, str]] = {}
        for name in tables:
            when_imported(_TABLES[name].library, functools.partial(self._note, name))

    def changes(self) -> dict[str, Values]:
        found = {}
        for name, before in self._before.items():
            now = _TABLES[name].read(sys.modules[_TABLES[name].library])
            found[name] = dict.fromkeys(before.keys() - now.keys())
            found[name].update({key: value for key, value in now.items() if repr(value) != before.get(key)})
        return {name: values for name, values in found.items() if values}

    def apply(self, changes: Mapping[str, Values], overwrites: bool) -> None:
        """Applies a job's changes. A setting that the kernel changed too is kept, unless `overwrites`."""
        own = {} if overwrites else self.changes()
        for name, values in changes.items():
            for key in (key for key in values if key not in own.get(name, ())):
                when_imported(_TABLES[name].library, functools.partial(_write, name, key, values[key]))

    def _note(self, name: str, library: object) -> None:
        self._before[name] = {key: repr(value) for key, value in _TABLES[name].read(library).items()}


def _write(name: str, key: str, value: object, library: object) -> None:
    from .unavailable import Unavailable

    try:
        if type(value) is not Unavailable:
            _TABLES[name].write(library, key, value)
    except Exception as error:  # the node has another version, or a folder that this machine lacks
        print(f"The job set {name}'s {key}, which can't be set here: {error}", file=sys.stderr)


def pandas_options(pandas: Any) -> Values:
    config = pandas._config.config
    places = {name: config._get_root(name) for name in config._registered_options}
    return {name: table[key] for name, (table, key) in places.items()}


def matplotlib_options(options: Any) -> Values:
    items = dict.items(options)  # indexing would choose a backend
    return {name: value for name, value in items if name not in _FRONT_END_OPTIONS}


def _environment(_: object) -> Values:
    stay = (belongs_to_kernel, belongs_to_machine, belongs_to_rank, set_by_library)
    return {
        name: value
        for name, value in os.environ.items()
        if not (looks_secret(name, value) or any(test(name) for test in stay))
        and not points_to_process(name, value, os.getpid())
    }


def _set_variable(_: object, name: str, value: str | None) -> None:
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def _numpy(numpy: Any) -> Values:
    return {**numpy.get_printoptions(), **{f"seterr.{name}": how for name, how in numpy.geterr().items()}}


def _set_in_numpy(numpy: Any, key: str, value: object) -> None:
    if key.startswith("seterr."):
        numpy.seterr(**{key.partition(".")[2]: value})
    else:  # `set_printoptions` resets the formatter unless it is passed again
        numpy.set_printoptions(**{"formatter": numpy.get_printoptions()["formatter"], key: value})


def _torch(torch: Any) -> Values:
    is_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    return {
        "set_default_dtype": torch.get_default_dtype(),
        "set_grad_enabled": torch.is_grad_enabled(),
        "set_anomaly_enabled": torch.is_anomaly_enabled(),
        "use_deterministic_algorithms": (torch.are_deterministic_algorithms_enabled(), is_lenient),
        **{f"cudnn.{name}": getattr(torch.backends.cudnn, name) for name in ("benchmark", "deterministic")},
        **{
            f"print.{name}": getattr(torch._tensor_str.PRINT_OPTS, name)
            for name in ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
        },
    }


def _set_in_torch(torch: Any, key: str, value: Any) -> None:
    holder, _, name = key.rpartition(".")
    if holder:
        setattr(torch.backends.cudnn if holder == "cudnn" else torch._tensor_str.PRINT_OPTS, name, value)
    elif name == "use_deterministic_algorithms":
        torch.use_deterministic_algorithms(value[0], warn_only=value[1])
    else:
        getattr(torch, name)(value)


def filter_arguments(warnings: Any) -> list[list[Any]]:
    """Returns the arguments of `filterwarnings` for each filter of a built-in category, as plain data."""
    known = (each for each in warnings.filters if each[2].__module__ == "builtins")
    return [
        ["" if part is None else getattr(part, "pattern", getattr(part, "__name__", part)) for part in each]
        for each in known
    ]


def add_filter(warnings: Any, arguments: list[Any]) -> None:
    action, message, category, module, line = arguments
    warnings.filterwarnings(action, message, getattr(sys.modules["builtins"], category), module, line)


def _loggers(logging: Any) -> Values:
    """Returns the settings of the user's loggers. A library sets up its own when it is imported."""
    named = logging.root.manager.loggerDict.items()
    own = [each for name, each in named if not _is_library(name.partition(".")[0])]
    return {
        each.name: (each.level, each.propagate, [it for it in each.handlers if _is_standard(it)])
        for each in (logging.root, *own)
        if isinstance(each, logging.Logger)
    }


def _is_library(package: str) -> bool:
    if package == "__main__" or package not in sys.modules:
        return False
    spec = getattr(sys.modules[package], "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else ()
    return not any(is_local(package, place) for place in places)


def _is_standard(handler: object) -> bool:
    return type(handler).__module__ in ("logging", "logging.handlers", "__main__")


def _set_up_logger(logging: Any, name: str, state: Any) -> None:
    from ..graph.reducers.loggers import add_handlers

    logger = logging.getLogger(name)
    level, logger.propagate, handlers = state
    logger.setLevel(level)
    add_handlers(logger, [each for each in handlers if issubclass(type(each), logging.Handler)])


_TABLES = {
    "folder": _Table("os", lambda _: {"path": os.getcwd()}, lambda _, key, path: os.chdir(path)),
    "environment": _Table("os", _environment, _set_variable),
    "numpy": _Table("numpy", _numpy, _set_in_numpy),
    "torch": _Table("torch", _torch, _set_in_torch),
    "pandas": _Table("pandas", pandas_options, lambda pandas, key, value: pandas.set_option(key, value)),
    "matplotlib": _Table(
        "matplotlib",
        lambda matplotlib: matplotlib_options(matplotlib.rcParams),
        lambda matplotlib, key, value: matplotlib.rcParams.update({key: value}),
    ),
    "sklearn": _Table(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, key, value: sklearn.set_config(**{key: value}),
    ),
    "warnings": _Table(
        "warnings",
        lambda warnings: {repr(each): each for each in reversed(filter_arguments(warnings))},
        lambda warnings, key, arguments: add_filter(warnings, arguments) if arguments else None,
    ),
    "logging": _Table("logging", _loggers, _set_up_logger),
}
