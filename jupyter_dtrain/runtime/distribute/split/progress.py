"""Reports which calls are split, and stops a job that has begun to train with none."""

from __future__ import annotations

from collections.abc import Sequence

from ....errors import DTrainError
from ...protocol import rank_channel
from .. import state
from ..group import world

_PASSES_WITHOUT_A_SPLIT = 5
_MOST_REPORTS = 100
_NO_CALLS = "Only calls of a `torch.nn.Module` with parameters are split, and it makes none."

_reported: set[tuple[str, bool, str]] = set()
_reasons: dict[str, str] = {}
_split: set[str] = set()
_waiting: list[tuple[str, bool, str]] = []


def has_split() -> bool:
    return bool(_split)


def note_split(name: str, is_training: bool, shares: Sequence[int]) -> None:
    """Reports a split call, if it is the first of its model in this mode."""
    if not _split:
        state.on_stop(_end_together)
    _split.add(name)
    _report(name, is_training, shares, "")


def note_whole(name: str, is_training: bool, reason: str, is_temporary: bool) -> None:
    """Reports a call that runs whole. A temporary reason waits, and is dropped if the model is split."""
    if not is_temporary:
        _reasons[name] = reason
        _report(name, is_training, [], reason)
    elif name not in _reasons:
        if not _waiting:
            state.on_stop(_report_waiting)
        _reasons[name] = reason
        _waiting.append((name, is_training, reason))


def require_a_split(passes: int) -> None:
    """Raises if the code has run several backward passes, and no call has been split."""
    if passes == _PASSES_WITHOUT_A_SPLIT:
        _report_waiting()
    if passes < _PASSES_WITHOUT_A_SPLIT or _split:
        return
    causes = [f"`{name}` runs whole on every rank: {reason}." for name, reason in list(_reasons.items())[:5]]
    cause = " ".join(causes) or _NO_CALLS
    raise DTrainError(
        f"Nothing in this training can be split, so all {world().size} ranks would do the same work. "
        f"{cause}\nSubmit it with one rank (--nodes 1 --procs 1), or distribute it by hand. To run the same "
        "code on every rank, add --distribute=false."
    )


def _end_together() -> None:
    """Lets a rank that has more steps to go fail with the cause, and not with a lost connection."""
    if state.can_exchange():
        world().exchange("has finished", None)


def _report_waiting() -> None:
    while _waiting:
        name, is_training, reason = _waiting.pop(0)
        if name not in _split and _reasons[name] == reason:
            _report(name, is_training, [], reason)


def _report(name: str, is_training: bool, shares: Sequence[int], reason: str) -> None:
    if (name, is_training, reason) not in _reported and len(_reported) < _MOST_REPORTS:
        _reported.add((name, is_training, reason))
        if world().rank == 0 and rank_channel.in_job():
            rank_channel.report(
                "split", name=name, is_training=is_training, shares=list(shares), reason=reason
            )
