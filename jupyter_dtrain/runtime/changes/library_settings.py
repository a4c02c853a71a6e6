"""Restores the library settings and random generators that `capture.kernel` recorded as plain data."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from ..protocol.launch import DISTRIBUTED_VARIABLE
from ..system.import_hooks import when_imported
from .process_settings import add_filter


def restore(settings: Iterable[tuple[str, str, Any]]) -> None:
    for library, kind, value in settings:
        when_imported(library, functools.partial(_RESTORERS[kind], value))


def generator_states() -> Iterator[tuple[str, str, Any]]:
    """Yields the state of each global random generator that is loaded, as `restore` takes it."""
    if random := sys.modules.get("random"):
        version, words, spare = random.getstate()
        yield "random", "python generator", [version, list(words), spare]
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(numpy.mtrand._rand._bit_generator, numpy.MT19937):
        kind, words, *rest = numpy.get_state()
        yield "numpy.random", "numpy generator", [kind, words.tolist(), *rest]
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "get_rng_state"):  # a job may be stopped half-way through importing torch
        cuda = torch.cuda.is_initialized() and _as_text(torch.cuda.get_rng_state())
        states = {"seed": torch.initial_seed(), "cpu": _as_text(torch.get_rng_state()), "cuda": cuda}
        yield "torch", "torch generator", states


def _as_text(state: Any) -> str:
    return bytes(state.tolist()).hex()


def _call(call: tuple[str, list[Any], Mapping[str, Any]], library: ModuleType) -> None:
    path, args, keywords = call
    function: Any = functools.reduce(getattr, path.split("."), library)
    function(*args, **keywords)


def _decimal_context(values: Mapping[str, Any], decimal: Any) -> None:
    traps = [getattr(decimal, name) for name in values["traps"]]
    decimal.setcontext(decimal.Context(**{**values, "traps": traps}))


def _warning_filters(filters: list[list[Any]], warnings: Any) -> None:
    for arguments in reversed(filters):
        add_filter(warnings, arguments)


def _python_generator(state: list[Any], random: Any) -> None:
    version, words, spare = state
    random.setstate((version, tuple(words), spare))


def _torch_generator(state: Mapping[str, Any], torch: Any) -> None:
    def tensor(text: str) -> Any:
        return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)

    torch.manual_seed(state["seed"])  # for devices that the kernel never used
    torch.set_rng_state(tensor(state["cpu"]))
    if state["cuda"] and DISTRIBUTED_VARIABLE in os.environ and torch.cuda.is_available():
        torch.cuda.init()  # or torch would apply the seed later, over the state
    if state["cuda"]:  # is_available() would start CUDA, after which the code could not fork its ranks
        torch.cuda.set_rng_state_all([tensor(state["cuda"])] * torch.cuda.device_count())


_RESTORERS: dict[str, Any] = {
    "call": _call,
    "decimal context": _decimal_context,
    "warning filters": _warning_filters,
    "default dtype": lambda name, torch: torch.set_default_dtype(getattr(torch, name)),
    "python generator": _python_generator,
    "numpy generator": lambda state, random: random.set_state(tuple(state)),
    "torch generator": _torch_generator,
}
