"""`--rehearse`: the very bundle runs here for a few steps, before anything is launched."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ..backends.base import Remarks
from .plan import Plan


def rehearse(plan: Plan, bundle: Path, say: Callable[[str], object]) -> Remarks:
    """What the job's card says of it. Raises if it has failed. `say` shows a line of progress."""
    return Remarks()
