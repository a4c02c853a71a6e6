"""Reads the state of the global random generators, and works out whether the notebook seeded each."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...runtime.changes.library_settings import generator_states
from ..code.history import History
from .settings import Setting

GENERATORS: tuple[str, ...] = ("random", "numpy.random", "torch")  # their state travels both ways
_SEED_ONLY_THEIR_OWN = ("random", "numpy", "torch", "tensorflow", "jax")


class Generator(NamedTuple):
    setting: Setting
    seeded: bool


def generators(history: History, namespace: Mapping[str, Any]) -> Iterator[Generator]:
    seeders = [name for called in history.seeders if (name := history.resolve(called, namespace))]
    libraries = {name.partition(".")[0] for name in seeders if name != "torch.seed"}

    for setting in generator_states():
        if setting[0] == "random":
            # Its state does not show seeding, so look for the calls, including helpers such as set_seed.
            by_helper = libraries.difference(_SEED_ONLY_THEIR_OWN) or "keras.utils" in " ".join(seeders)
            seeded = "random" in libraries or bool(by_helper)
        elif setting[0] == "torch":  # an unseeded one starts from a far larger random number
            seeded = setting[2]["seed"] < 2**32 or "torch" in libraries
        else:  # `seed` drops the sequence that it started from
            seeded = sys.modules["numpy.random"].mtrand._rand._bit_generator._seed_seq is None
        yield Generator(setting, seeded)

    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager and eager.context_safe()
    if context and context._seed is not None:
        yield Generator(("tensorflow", "call", ("random.set_seed", [int(context._seed)], {})), True)
