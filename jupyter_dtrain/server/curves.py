"""Serves metric curves in more detail than a card's. Each request reads only the events that are new."""

from __future__ import annotations

import math
import threading
from pathlib import Path
from typing import Any

from ..runtime.protocol.events import EventReader
from ..status.metrics import Curves

_MOST_CURVES = 100
_BUCKETS = 1024
_SECONDS_A_REQUEST = 0.5


class CurveReader:
    def __init__(self, out: Path) -> None:
        self._events, self._curves = EventReader(out), Curves(_MOST_CURVES, _BUCKETS)
        self._lock = threading.Lock()

    def read(self) -> dict[str, Any]:
        with self._lock:
            complete = self._events.read_batch(self._curves.add, _SECONDS_A_REQUEST)
            curves = [
                {
                    "name": curve.name,
                    "steps": [step for step, _ in curve.points],
                    "values": [value if math.isfinite(value) else None for _, value in curve.points],
                    "restarts": curve.restarts,
                }
                for curve in self._curves.curves()
            ]
        return {"curves": curves, "complete": complete}
