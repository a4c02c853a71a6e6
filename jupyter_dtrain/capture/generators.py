"""The state of the global random generators, and whether the notebook seeded each."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .history import History
from .settings import Setting

_SEED_ONLY_THEIR_OWN = ("random", "numpy", "torch", "tensorflow", "jax")


class Generator(NamedTuple):
    setting: Setting
    seeded: bool


def generators(history: History, namespace: Mapping[str, Any]) -> Iterator[Generator]:
    seeders = [name for called in history.seeders if (name := history.resolve(called, namespace))]
    libraries = {name.partition(".")[0] for name in seeders if name != "torch.seed"}

    if random := sys.modules.get("random"):
        # Its state bears no mark of seeding, so the calls must tell. Helpers such as set_seed cover it too.
        by_helper = libraries.difference(_SEED_ONLY_THEIR_OWN) or "keras.utils" in " ".join(seeders)
        state = random.getstate()
        yield Generator(("random", "python generator", state), "random" in libraries or bool(by_helper))

    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(bits := numpy.mtrand._rand._bit_generator, numpy.MT19937):
        kind, words, *rest = numpy.get_state()
        seeded = bits._seed_seq is None  # `seed` drops the sequence that it started from
        yield Generator(("numpy.random", "numpy generator", [kind, words.tolist(), *rest]), seeded)

    if torch := sys.modules.get("torch"):
        cuda = torch.cuda.is_initialized() and _as_text(torch.cuda.get_rng_state())
        states = {"seed": torch.initial_seed(), "cpu": _as_text(torch.get_rng_state()), "cuda": cuda}
        is_chosen = torch.initial_seed() < 2**32  # an unseeded one starts from a far larger random number
        yield Generator(("torch", "torch generator", states), is_chosen or "torch" in libraries)

    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager and eager.context_safe()
    if context and context._seed is not None:
        yield Generator(("tensorflow", "call", ("random.set_seed", [int(context._seed)], {})), True)


def _as_text(state: Any) -> str:
    return bytes(state.tolist()).hex()
