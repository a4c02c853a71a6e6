"""Sends a library's metrics to the agent."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...frameworks.process_groups import own_rank
from ...protocol import rank_channel
from ...protocol.events import FROM_LIBRARY
from ..wrapping import around

_NAMES_A_REPORT, _LONGEST_NAME = 100, 200  # these keep a report below `rank_channel.LONGEST_REPORT`

_thread = threading.local()


def mute_writers(owner: Any, *names: str) -> None:
    """Makes no curves from what these methods write to TensorBoard. The values are reported another way."""

    @around(owner, *names)
    def _(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_muted, _thread.is_muted = are_writers_muted(), True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.is_muted = was_muted


def are_writers_muted() -> bool:
    return getattr(_thread, "is_muted", False)


def report(
    step: Any, values: Mapping[Any, Any], origin: str = FROM_LIBRARY, renamed: Mapping[str, str] | None = None
) -> None:
    """Reports those values that are single numbers. `renamed` gives full names to earlier reports' metrics.

    Unlike `dtrain.log`, this is no evidence for a checkpoint: a library may report in the middle of a save.
    """
    found = [(str(name)[:_LONGEST_NAME], _number(value)) for name, value in values.items()]
    numbers = [(name, number) for name, number in found if number is not None]
    renames = [(str(old)[:_LONGEST_NAME], new[:_LONGEST_NAME]) for old, new in (renamed or {}).items()]
    common = {"rank": own_rank(), "step": _number(step), "origin": origin}
    for start in range(0, len(numbers), _NAMES_A_REPORT):
        part = slice(start, start + _NAMES_A_REPORT)
        extra = {"renamed": dict(renames[part])} if renames else {}
        rank_channel.report("metrics", values=dict(numbers[part]), **common, **extra)


def _number(value: Any) -> float | None:
    with suppress(Exception):  # each kind of tensor has its own error for holding several numbers
        plain = value.item() if hasattr(value, "item") else value
        if not isinstance(plain, (str, bytes)):
            return int(plain) if isinstance(plain, int) and abs(plain) < 2**63 else float(plain)
    return None
