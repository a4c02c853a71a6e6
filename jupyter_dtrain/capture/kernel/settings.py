"""Reads the kernel's library settings as plain data, for `runtime.changes.library_settings` to restore."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...runtime.changes.library_settings import generator_states
from ...runtime.changes.process_settings import filter_arguments
from ..code.history import History

Setting = tuple[str, str, Any]  # library, kind, plain data

GENERATORS: tuple[str, ...] = ("random", "numpy.random", "torch")  # their state goes to the job and back
_SEED_ONLY_THEIR_OWN = ("random", "numpy", "torch", "tensorflow", "jax")
_LOOKS_LIKE_SET_UP = re.compile(r"(set|use|enable|disable|configure|init)(_\w+|[a-z]*)|seed")
REGISTERS = re.compile(
    r"register(_\w+|[a-z]*)|update|append|extend|insert|add_\w*(constructor|representer|resolver|globals)"
)
CARRIED_CALLS = re.compile(
    r"(random|numpy|torch|tensorflow|keras|transformers|accelerate|\w*lightning)\..*seed.*"
    r"|(numpy|torch)\.(.*\.)?(seterr|set_printoptions|set_default_dtype|set_num_threads|set_(rng_)?state"
    r"|set_float32_matmul_precision|use_deterministic_algorithms|set_grad_enabled|set_detect_anomaly)"
    r"|random\.setstate|sys\.setrecursionlimit|decimal\.setcontext|pandas\.set_option|sklearn\.set_config"
    r"|(torch\.)?multiprocessing\.set_start_method|matplotlib\.(.*\.)?(use|rcParams\.update)"
    r"|mlflow\.set_(experiment|(tracking|registry)_uri)"
    r"|seaborn\.set(_theme|_style|_context|_palette)?"
    r"|csv\.register_dialect|loguru\..*|(jax\.config|os\.environ|sys\.path|sys\.argv)\.\w+"
)
_TORCH = {  # maps each setter to its getter, and to the value that a new process has
    "set_float32_matmul_precision": ("get_float32_matmul_precision", "highest"),
    "use_deterministic_algorithms": ("are_deterministic_algorithms_enabled", False),
    "set_grad_enabled": ("is_grad_enabled", True),
    "set_anomaly_enabled": ("is_anomaly_enabled", False),
}
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_CSV_OPTIONS = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace"
_PLAIN = (bool, int, float, str, type(None))


class KernelSettings:
    def __init__(
        self, history: History, namespace: Mapping[str, Any], is_carried: Callable[[str], bool]
    ) -> None:
        """Reads the cells' library calls. `is_carried` tells whether a patch repeats a call's effect."""
        self._history, self._namespace, self._is_carried = history, namespace, is_carried
        self._calls = history.library_calls(namespace)

    def early(self) -> list[Setting]:
        """Returns the settings that change how values load, and so are restored before them."""
        return [
            _call("jax", "config.update", option, sys.modules["jax"].config.values[option])
            for option in self._subjects("jax.config.update")
            if type(sys.modules["jax"].config.values.get(option, ())) in _PLAIN
        ]

    def late(self) -> list[Setting]:
        return [*self._standard_library(), *self._numpy(), *self._torch()]

    def generators(self) -> Iterator[tuple[Setting, bool]]:
        """Yields the state of each global random generator, and whether the notebook seeded it."""
        resolved = (self._history.resolve(called, self._namespace) for called in self._history.seeders)
        seeders = list(filter(None, resolved))
        libraries = {name.partition(".")[0] for name in seeders if name != "torch.seed"}

        for setting in generator_states():
            if setting[0] == "random":
                # `random`'s state does not show seeding, so look for calls, including helpers like set_seed.
                by_helper = libraries.difference(_SEED_ONLY_THEIR_OWN) or "keras.utils" in " ".join(seeders)
                seeded = "random" in libraries or bool(by_helper)
            elif setting[0] == "torch":  # an unseeded torch generator has a random seed far above 2**32
                seeded = setting[2]["seed"] < 2**32 or "torch" in libraries
            else:  # `numpy.random.seed` clears the generator's seed sequence
                seeded = sys.modules["numpy.random"].mtrand._rand._bit_generator._seed_seq is None
            yield setting, seeded

        eager = sys.modules.get("tensorflow.python.eager.context")
        context = eager and eager.context_safe()
        if context and context._seed is not None:
            yield _call("tensorflow", "random.set_seed", int(context._seed)), True

    def arguments(self) -> list[str]:
        """Returns what the notebook has put into `sys.argv`, as people do to feed argparse."""
        changed = {*self._history.stores.get("sys", ()), *(name for name, _ in self._calls)}
        if not any(name.startswith("sys.argv") for name in changed):
            return []
        launched = sys.orig_argv[sys.orig_argv.index("-f") :][:2] if "-f" in sys.orig_argv else []
        return [str(word) for word in sys.argv[1:] if word not in launched]

    def left_behind(self, packages: Container[str]) -> Iterator[tuple[str, int]]:
        """Yields the calls that seem to set up one of the job's libraries, but whose effect can't travel."""
        for name, statement in self._calls:
            library, function = name.partition(".")[0], name.rpartition(".")[2]
            is_set_up = REGISTERS.fullmatch(function) or _LOOKS_LIKE_SET_UP.fullmatch(function)
            is_lost = not (CARRIED_CALLS.fullmatch(name) or self._is_carried(name))
            if statement.at_top and is_set_up and library in packages and is_lost:
                yield name, statement.cell

    def _called(self, *names: str) -> list[ast.Call]:
        return [statement.node for name, statement in self._calls if name in names]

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
            yield "warnings", "warning filters", filter_arguments(warnings)
        if self._called("csv.field_size_limit"):
            yield _call("csv", "field_size_limit", sys.modules["csv"].field_size_limit())
        if self._called("csv.register_dialect"):
            for name in (csv := sys.modules["csv"]).list_dialects():
                options = {option: getattr(csv.get_dialect(name), option) for option in _CSV_OPTIONS.split()}
                yield _call("csv", "register_dialect", name, **options)
        if self._called("multiprocessing.set_start_method", "torch.multiprocessing.set_start_method"):
            method = sys.modules["multiprocessing"].get_start_method(allow_none=True)
            yield _call("multiprocessing", "set_start_method", method, force=True)

    def _numpy(self) -> Iterator[Setting]:
        if numpy := sys.modules.get("numpy"):
            if numpy.geterr() != _NUMPY_ERRORS:
                yield _call("numpy", "seterr", **numpy.geterr())
            if calls := self._called("numpy.set_printoptions"):
                usual = ("precision", "threshold", "edgeitems", "linewidth", "suppress", "floatmode", "sign")
                names = {*usual, *(keyword.arg for call in calls for keyword in call.keywords)}
                options = {name: value for name, value in numpy.get_printoptions().items() if name in names}
                yield _call("numpy", "set_printoptions", **_plain(options))

    def _torch(self) -> Iterator[Setting]:
        torch = sys.modules.get("torch")
        if torch is None:
            return
        if torch.get_default_dtype() != torch.float32:
            yield "torch", "default dtype", str(torch.get_default_dtype()).removeprefix("torch.")
        for setter, (getter, fresh) in _TORCH.items():
            with suppress(RuntimeError):  # the matmul precision can't be read once it is set per backend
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
    names = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return {name: getattr(context, name) for name in names} | {"traps": traps}
