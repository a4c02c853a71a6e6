"""Starts every rank's global random generators alike, also those for which the kernel sends no state."""

from __future__ import annotations

import os
import random

from ..protocol.launch import JOB_VARIABLE
from ..system.import_hooks import when_imported


def seed_alike() -> None:
    # The port tells apart the runs of an export, which all have one id.
    source = random.Random(f"{os.environ[JOB_VARIABLE]} {os.environ['MASTER_PORT']}")
    for_python, for_numpy, for_torch = (source.getrandbits(bits) for bits in (64, 32, 63))
    random.seed(for_python)
    when_imported("numpy.random", lambda generators: generators.seed(for_numpy))
    when_imported("torch", lambda torch: torch.manual_seed(for_torch))
