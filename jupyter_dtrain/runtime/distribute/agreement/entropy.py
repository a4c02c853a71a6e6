"""Gives a generator that is made or seeded without a seed the same seed on every rank.

No exchange is needed: a seed follows from the job's key, the calls that led to it, and how often they were
made. So a generator that a library makes on one rank only does not shift the seeds of the others.
`secrets`, `os.urandom` and `random.SystemRandom` are left alone.
"""

from __future__ import annotations

import functools
import os
import random
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from ...system.import_hooks import when_imported
from ...system.module_locations import OUR_PACKAGE
from .. import callers, state
from ..patching import is_compiling, set_method

_RANDOM = sys.modules["_random"].Random  # the base class of `random.Random`


class _Seeds:
    """Makes seeds from the job's key and the calling lines, so that all ranks get the same ones."""

    def __init__(self) -> None:
        self._key, self._process = random.getrandbits(128), os.getpid()
        self._counts: Counter[object] = Counter()

    def draw(self, bits: int) -> int | None:
        """Returns a seed that all ranks have, or None where this process needs one of its own."""
        # `random` seeds a forked child before the fork hook of `state` has run.
        if is_compiling() or not state.is_in_step() or os.getpid() != self._process:
            return None
        place = _place_of_call()
        if any(module == "tempfile" for module, _ in place):  # its names must differ between the ranks
            return None
        self._counts[place] += 1
        return random.Random(f"{self._key} {place} {self._counts[place]}").getrandbits(bits)


def _place_of_call() -> tuple[tuple[str, int], ...]:
    """Returns the user's lines on the stack, and the libraries' lines that the innermost one has called.

    Libraries between the user's lines are left out: a progress bar takes another path where it is not shown.
    """
    lines, is_innermost = [], True
    for frame in callers.stack(sys._getframe()):
        is_users = callers.is_users_scope(frame.f_globals)
        is_innermost &= not is_users
        if is_users or (is_innermost and not callers.module_of(frame).startswith(OUR_PACKAGE)):
            lines.append((callers.module_of(frame), frame.f_lineno))
        if frame.f_code.co_name == "<module>":  # ranks may import a module from different places
            break
    return tuple(lines)


def start() -> None:
    """Patches the generators. The global one of `random` must already be the same on all ranks."""
    seeds, seed = _Seeds(), _RANDOM.seed

    @functools.wraps(seed)
    def seed_alike(generator: Any, value: Any = None, /) -> None:
        seed(generator, seeds.draw(128) if value is None else value)

    set_method(_RANDOM, "seed", seed_alike)
    when_imported("numpy.random", functools.partial(_patch_numpy, seeds))
    when_imported("torch", functools.partial(_patch_torch, seeds))


def _patch_numpy(seeds: _Seeds, generators: Any) -> None:
    with suppress(AttributeError):
        module = generators.bit_generator
        randbits = module.randbits  # every kind of generator gets its entropy here
        module.randbits = lambda bits: seeds.draw(bits) or randbits(bits)


def _patch_torch(seeds: _Seeds, torch: Any) -> None:
    seed = torch.Generator.seed

    @functools.wraps(seed)
    def seed_alike(generator: Any) -> Any:
        value = seeds.draw(63)
        return seed(generator) if value is None else generator.manual_seed(value).initial_seed()

    set_method(torch.Generator, "seed", seed_alike)
