"""The last complete contents of `checkpoint_dir()`: sealed on the nodes, and put together by the follower."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Restored:
    files: int
    size: int
    sealed_at: float


def restore(out: Path, into: Path) -> Restored | None:
    """Put the newest checkpoint that has arrived whole in `out`, from any attempt, into a new folder.

    None, and no folder, if there is none. Safe to repeat after an interruption.
    """
    return None
