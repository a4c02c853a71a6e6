"""Finds the options that libraries keep in their own tables, and the loggers that the notebook set up."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Iterator
from typing import Any

from ...runtime.changes.process_settings import matplotlib_options, pandas_options
from ...runtime.graph import patches
from ...runtime.graph.reduction import RECEIVER, Invoke
from ..findings import Patch

_WHY = "set in the kernel"


def changed_options(packages: Container[str], loggers: Iterable[str]) -> Iterator[Patch]:
    """Yields a patch for each changed option. Options are read live, whichever call changed them."""
    readers = {"pandas": _pandas, "matplotlib": _matplotlib, "sklearn": _sklearn, "hydra": _hydra}
    for library, read in readers.items():
        is_used = library in packages or (library == "matplotlib" and "seaborn" in packages)
        if is_used and library in sys.modules:
            yield from read(sys.modules[library])
    if "loguru" in packages and "loguru" in sys.modules:
        core = sys.modules["loguru"].logger._core
        yield Patch("loguru's sinks", core, core, _WHY)
    if loggers and "logging" in sys.modules:
        yield from _loggers(sys.modules["logging"], loggers)


def _pandas(pandas: Any) -> Iterator[Patch]:
    for name, value in pandas_options(pandas).items():
        if value != pandas._config.config._registered_options[name].defval:
            yield _option(f"pandas option {name}", value, "pandas", "set_option", name, value)


def _matplotlib(matplotlib: Any) -> Iterator[Patch]:
    original, now = map(matplotlib_options, (matplotlib.rcParamsOrig, matplotlib.rcParams))
    changed = {name: value for name, value in now.items() if repr(value) != repr(original.get(name))}
    if changed:
        yield _option("matplotlib.rcParams", changed, "matplotlib", "rcParams.update", changed)


def _sklearn(sklearn: Any) -> Iterator[Patch]:
    for name, value in sklearn.get_config().items():
        if value != sklearn._config._global_config[name]:
            yield _option(f"sklearn option {name}", value, "sklearn", "set_config", **{name: value})


def _hydra(hydra: Any) -> Iterator[Patch]:
    """Yields a patch that repeats the Hydra `initialize` that is still in force."""
    current = getattr(sys.modules.get("hydra.core.global_hydra"), "GlobalHydra", None)
    if not (current and current().is_initialized()):
        return
    searched = current().config_loader().get_search_path().get_path()
    place = next((each.path for each in searched if each.provider == "main"), None)
    # Only Hydra 1.2 and 1.3 use `version_base`.
    is_versioned = hydra.__version__.startswith(("1.2", "1.3"))
    base = {"version_base": str(hydra.version.getbase())} if is_versioned else {}
    way = "initialize_config_module" if str(place).startswith("pkg://") else "initialize_config_dir"
    place = place and place.rpartition("://")[2]
    yield _option("Hydra's config path", place, "hydra", way if place else "initialize", place, **base)


def _loggers(logging: Any, names: Iterable[str]) -> Iterator[Patch]:
    manager = logging.root.manager
    for logger in (logging.root, *map(manager.loggerDict.get, sorted({*names, "__main__"}))):
        if isinstance(logger, logging.Logger):
            yield Patch(f"logger {logger.name}", logger, logger, _WHY)
    if manager.disable:
        yield _option("logging.disable", manager.disable, "logging", "disable", manager.disable)


def _option(name: str, value: object, module: str, function: str, *args: object, **keywords: object) -> Patch:
    return Patch(name, Invoke(patches.call, RECEIVER, module, function, args, keywords), value, _WHY)
