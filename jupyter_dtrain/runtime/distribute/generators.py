"""Starts every rank's global random generators alike, also those for which the kernel sends no state."""

from __future__ import annotations

import os
import random
import sys
from typing import Any

from ..changes.library_settings import generator_states
from ..protocol.launch import JOB_VARIABLE, RETRIES_VARIABLE
from ..system.import_hooks import when_imported

_SMALLEST_RANDOM_SEED = 2**32  # a smaller seed of torch's was chosen by the code
_seeded: dict[str, Any] = {}  # by library: its generator's state, right after it was seeded here


def seed_alike() -> None:
    """Gives the global generators of Python, NumPy and torch the same seeds on all the job's ranks."""
    # The port tells apart the runs of an export, which all have one id. A retry must repeat a random split.
    port = os.environ["MASTER_PORT"] if os.environ.get(RETRIES_VARIABLE, "0") == "0" else ""
    source = random.Random(f"{os.environ[JOB_VARIABLE]} {port}")
    for_python, for_numpy, for_torch = (source.getrandbits(bits) for bits in (64, 32, 63))
    _seed(random, for_python)
    when_imported("numpy.random", lambda library: _seed(library, for_numpy))
    when_imported("torch", lambda torch: torch.manual_seed(for_torch))


def seed_apart() -> None:
    """Reseeds at random, except on rank 0, each generator that the code has certainly not seeded."""
    if os.environ["DTRAIN_RANK"] == "0":
        return
    for library, _, state in list(generator_states()):
        if state["seed"] >= _SMALLEST_RANDOM_SEED if library == "torch" else state == _seeded.get(library):
            sys.modules[library].seed()


def _seed(library: Any, seed: int) -> None:
    library.seed(seed)
    _seeded.update({name: state for name, _, state in generator_states() if name == library.__name__})
