"""Where the steward keeps the nodes' current checkpoints. In the depot, every one would stay for good."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..checkpoints.records import DIGEST, FILES
from ..checkpoints.store import CheckpointStore
from ..protocol.launch import CHECKPOINTS
from .batches import Slice

SEALED = re.compile(rf"{CHECKPOINTS}/\d+-\d+/(\w+\.json|{FILES}/{DIGEST})")
CLEARED = -1  # as a slice's offset


class CheckpointCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, slices: list[Slice]) -> list[Slice]:
        """Returns those that are not of checkpoints."""
        for name, offset, _, data in slices:
            if SEALED.fullmatch(name) and offset == CLEARED:
                (self._folder / name).unlink(missing_ok=True)
            elif SEALED.fullmatch(name):
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                with open(self._folder / name, "ab") as file:
                    file.truncate(offset)
                    file.write(data)
        return [each for each in slices if not each[0].startswith(f"{CHECKPOINTS}/")]

    def hand_over(self, most_bytes: int) -> Iterator[list[Slice]]:
        """A parcel's worth at a time. Afterwards it is empty."""
        store = self._folder / CHECKPOINTS
        slices: list[Slice] = []
        room = most_bytes
        for name in CheckpointStore.at(store).needed():
            with open(store / name, "rb") as file:
                while True:
                    offset, data = file.tell(), file.read(room)
                    slices.append((f"{CHECKPOINTS}/{name}", offset, 0o600, data))
                    if room := room - len(data):
                        break
                    yield slices
                    slices, room = [], most_bytes
            (store / name).unlink()
        yield slices
        shutil.rmtree(store, ignore_errors=True)
