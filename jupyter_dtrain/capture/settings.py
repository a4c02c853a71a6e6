"""What the kernel has set in its libraries, random generators included, in the form that `runtime.settings` restores."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

from .code import dotted_name
from .history import History

Setting = tuple[str, str, Any]  # library, kind, plain data

_LOOKS_LIKE_SET_UP = re.compile(
    r"(set|use|enable|disable|register|configure|init)(_\w+|[a-z]*)|basicConfig|update"
)
_CARRIED = re.compile(
    r".*seed.*|.*\.(seterr|set_printoptions|set_default_dtype|set_num_threads|set_float32_matmul_precision|set_state"
    r"|use_deterministic_algorithms|set_grad_enabled|set_detect_anomaly|setrecursionlimit|setcontext|set_option)"
    r"|logging\..*|(jax\.config|os\.environ)\.\w+|jupyter_dtrain\..*"
)
_TORCH = {  # the setter's name: its getter's, and the value that a new process has
    "set_float32_matmul_precision": ("get_float32_matmul_precision", "highest"),
    "use_deterministic_algorithms": ("are_deterministic_algorithms_enabled", False),
    "set_grad_enabled": ("is_grad_enabled", True),
    "set_anomaly_enabled": ("is_anomaly_enabled", False),
}
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_PLAIN = (bool, int, float, str, type(None))


class Settings:
    def __init__(self, history: History, namespace: Mapping[str, Any]) -> None:
        self._history, self._namespace = history, namespace
        self._calls = [
            (name, statement.node, statement.cell)
            for root, calls in history.calls.items()
            if history.resolve(root, namespace)
            for statement in calls.values()
            if (name := history.resolve(dotted_name(statement.node.func) or "", namespace))
        ]

    def early(self) -> list[Setting]:
        """Those that change how values load."""
        return [
            _call("jax", "config.update", option, sys.modules["jax"].config.values[option])
            for option in self._subjects("jax.config.update")
            if type(sys.modules["jax"].config.values.get(option, ())) in _PLAIN
        ]

    def late(self) -> list[Setting]:
        return [*self._standard_library(), *self._numpy(), *self._pandas(), *self._torch()]

    def generators(self, seeded: bool) -> list[Setting]:
        """The global random generators that the notebook seeded, or the others."""
        found: list[tuple[bool, Setting]] = []
        if random := sys.modules.get("random"):
            found.append((self._seeded("random"), ("random", "python generator", random.getstate())))
        if numpy := sys.modules.get("numpy.random"):
            generator = numpy.mtrand._rand._bit_generator
            if type(generator).__name__ == "MT19937":
                kind, words, *rest = numpy.get_state()
                state = "numpy.random", "numpy generator", [kind, words.tolist(), *rest]
                found.append(
                    (generator._seed_seq is None, state)
                )  # `seed` drops the sequence that it started from
        if torch := sys.modules.get("torch"):
            cuda = torch.cuda.is_initialized() and bytes(torch.cuda.get_rng_state().tolist()).hex()
            states = {
                "seed": torch.initial_seed(),
                "cpu": bytes(torch.get_rng_state().tolist()).hex(),
                "cuda": cuda,
            }
            # An unseeded one starts from 64 random bits. People choose smaller numbers.
            found.append(
                (torch.initial_seed() < 2**32 or self._seeded("torch"), ("torch", "torch generator", states))
            )
        return [setting for was_seeded, setting in found if was_seeded == seeded]

    def left_behind(self, packages: Container[str]) -> Iterator[tuple[str, int]]:
        """Calls that seem to have set up a library that the job uses, in a way that can't be read back."""
        for name, _, cell in self._calls:
            is_set_up = _LOOKS_LIKE_SET_UP.fullmatch(name.rpartition(".")[2]) and not _CARRIED.fullmatch(name)
            if is_set_up and name.partition(".")[0] in packages and not name.startswith("matplotlib.use"):
                yield name, cell

    def _seeded(self, library: str) -> bool:
        names = {self._history.resolve(name, self._namespace) or "" for name in self._history.seeders}
        own = any(name.partition(".")[0] == library and name != "torch.seed" for name in names)
        # A helper such as transformers.set_seed seeds them all.
        helpers = any(
            name.partition(".")[0] not in ("", "random", "numpy", "torch", "tensorflow", "jax")
            for name in names
        )
        return own or (library == "random" and helpers)

    def _called(self, *names: str) -> list[ast.Call]:
        return [node for name, node, _ in self._calls if name in names]

    def _subjects(self, function: str) -> list[str]:
        firsts = (getattr(call.args[0], "value", None) for call in self._called(function) if call.args)
        return [first for first in firsts if isinstance(first, str)]

    def _standard_library(self) -> Iterator[Setting]:
        if self._called("sys.setrecursionlimit"):
            yield _call("sys", "setrecursionlimit", sys.getrecursionlimit())
        if decimal := sys.modules.get("decimal"):
            context, fresh = map(_describe_context, (decimal.getcontext(), decimal.DefaultContext))
            if context != fresh:
                yield "decimal", "decimal context", context
        if self._called("warnings.filterwarnings", "warnings.simplefilter"):
            filters = [
                [
                    action,
                    getattr(message, "pattern", ""),
                    category.__name__,
                    getattr(module, "pattern", module or ""),
                    line,
                ]
                for action, message, category, module, line in warnings.filters
                if isinstance(category, type) and category.__module__ == "builtins"
            ]
            yield "warnings", "warning filters", filters
        if self._called("logging.basicConfig"):
            root = sys.modules["logging"].root
            formatter = next((handler.formatter for handler in root.handlers if handler.formatter), None)
            style = {"format": formatter._fmt, "datefmt": formatter.datefmt} if formatter else {}
            yield _call("logging", "basicConfig", level=root.level, **style)

    def _numpy(self) -> Iterator[Setting]:
        if numpy := sys.modules.get("numpy"):
            if numpy.geterr() != _NUMPY_ERRORS:
                yield _call("numpy", "seterr", **numpy.geterr())
            if calls := self._called("numpy.set_printoptions"):
                usual = ("precision", "threshold", "edgeitems", "linewidth", "suppress", "floatmode", "sign")
                names = {*usual, *(keyword.arg for call in calls for keyword in call.keywords)}
                options = {name: value for name, value in numpy.get_printoptions().items() if name in names}
                yield _call("numpy", "set_printoptions", **_plain(options))

    def _pandas(self) -> Iterator[Setting]:
        for option in self._subjects("pandas.set_option"):
            with suppress(KeyError):
                if type(value := sys.modules["pandas"].get_option(option)) in _PLAIN:
                    yield _call("pandas", "set_option", option, value)

    def _torch(self) -> Iterator[Setting]:
        torch = sys.modules.get("torch")
        if torch is None:
            return
        if torch.get_default_dtype() != torch.float32:
            yield "torch", "default dtype", str(torch.get_default_dtype()).removeprefix("torch.")
        for setter, (getter, fresh) in _TORCH.items():
            with suppress(RuntimeError):  # the matmul precision, once it has been set for each backend
                if (value := getattr(torch, getter)()) != fresh:
                    lenient = (
                        "deterministic" in setter and torch.is_deterministic_algorithms_warn_only_enabled()
                    )
                    yield _call("torch", setter, value, **({"warn_only": True} if lenient else {}))
        if self._called("torch.set_num_threads"):  # otherwise ranks share the node's cores
            yield _call("torch", "set_num_threads", torch.get_num_threads())
        if self._called("torch.set_printoptions"):
            yield _call("torch", "set_printoptions", **_plain(vars(torch._tensor_str.PRINT_OPTS)))


def _call(library: str, function: str, *args: object, **keywords: object) -> Setting:
    return library, "call", (function, args, keywords)


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if type(value) in _PLAIN}


def _describe_context(context: Any) -> dict[str, Any]:
    traps = sorted(signal.__name__ for signal, trapped in context.traps.items() if trapped)
    return {
        name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    } | {"traps": traps}
