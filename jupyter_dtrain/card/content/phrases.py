"""Builds the phrases that the HTML card and the text card share."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from ...snapshot import Rank, Snapshot, Split, Stack, Stacks, State, SweepSnapshot, Trial
from ...wording import counted, listed, ranges, split_phrase

Shown = Snapshot | SweepSnapshot

ODD = "◀ odd one out"

# Each state has a shape as well as a colour, for those who can't tell the colours apart.
_MARKS = {"pending": "○", "running": "●", "succeeded": "✓", "failed": "✗"}
_MOST_STACKS = 9
_MOST_ATTEMPTS = 5
_LONGEST_VALUE = 40
_DAY = 86_400


def mark(state: str) -> str:
    return _MARKS.get(state, "■")


def format_duration(seconds: float) -> str:
    """Formats a measured time in its two largest units, such as `42s`, `3m 07s` or `2d 4h`."""
    if seconds < 9.95:
        return f"{max(0.0, seconds):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def format_limit(seconds: float) -> str:
    """Formats a configured time exactly, as a flag takes it: `1d`, `1h 30m` or `0.5s`."""
    parts, rest = [], round(seconds, 3)
    for unit, size in (("d", _DAY), ("h", 3600), ("m", 60)):
        count, rest = divmod(rest, size)
        parts += [f"{count:.0f}{unit}"] if count else []
    return " ".join([*parts, f"{rest:g}s"] if rest or not parts else parts)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def shortened(text: str, longest: int = _LONGEST_VALUE) -> str:
    line = " ".join(text.split())
    return line if len(line) <= longest else f"{line[: longest - 1]}…"


def elapsed(snapshot: Shown) -> str:
    """Formats how long the job has run or, until it starts, how long it has waited."""
    seconds = (snapshot.ended_at or snapshot.as_of) - (snapshot.started_at or snapshot.submitted_at)
    # A live clock is redrawn too seldom to show tenths of a second.
    return format_duration(seconds) if snapshot.state.finished or seconds > 10 else f"{max(0, int(seconds))}s"


def facts(shown: Shown) -> list[str]:
    """Returns the short facts beside the title, such as the backend and the shape."""
    if isinstance(shown, SweepSnapshot):
        limit = f", {shown.max_parallel} at a time" * (0 < shown.max_parallel < len(shown.trials))
        each = _backend_facts(shown.trials[0]) if shown.trials else []
        timeout = next((job.timeout for job in shown.trials if job.timeout), None)
        each += [f"--timeout {_as_flag(timeout)} each"] if timeout and not shown.finished else []
        return [f"sweep of {counted(len(shown.trials), 'trial')}{limit}", *each]
    trial = shown.trial
    membership = f"trial {trial.number} of sweep {trial.sweep}: {swept(trial)}" if trial else ""
    return [fact for fact in (attempt(shown), *_backend_facts(shown), membership) if fact]


def time_limit(job: Snapshot) -> str:
    """Says when a live job will be stopped or, until a node is up, how long it may run."""
    if not job.timeout or job.state.finished:
        return ""
    limit = _as_flag(job.timeout)
    if not job.deadline:
        return f"--timeout {limit}"
    deadline = time.strftime("%b %d, %H:%M %Z", time.localtime(job.deadline))
    return f"times out {deadline} (--timeout {limit})"


def _as_flag(seconds: float) -> str:
    return "24h" if seconds == _DAY else format_limit(seconds).replace(" ", "")  # --help says 24h, not 1d


def attempt(job: Snapshot) -> str:
    """Returns `attempt 2 of 3`, or "" during the first attempt."""
    return f"attempt {len(job.attempts) + 1} of {job.retries + 1}" if job.attempts else ""


def _backend_facts(job: Snapshot) -> list[str]:
    framework = "" if job.framework == "none" else job.framework
    return [fact for fact in (job.backend, job.shape, framework) if fact]


def swept(trial: Trial) -> str:
    return " ".join(f"{name}={shortened(value)}" for name, value in trial.values)


def earlier_attempts(snapshot: Snapshot) -> list[str]:
    lines = []
    for number, ended in enumerate(snapshot.attempts, 1):
        restart = f"Resumed from {ended.resumed_from}" if ended.resumed_from else "No checkpoint: began again"
        lines.append(
            f"↻ Attempt {number} ended at {_clock(ended.ended_at)}: {ended.cause.rstrip('.')}. {restart}."
        )
    hidden = len(lines) - _MOST_ATTEMPTS
    return [f"… {counted(hidden, 'earlier attempt')}", *lines[hidden:]] if hidden > 0 else lines


def split_line(split: Split) -> str:
    return f"`{split.name}`{split_phrase(split.is_training, split.shares, split.reason)}"


def stack_groups(stacks: Stacks) -> tuple[list[Stack], str]:
    """Returns the stacks to show (the commonest, then the odd ones first) and a line counting the rest."""
    groups = stacks.groups
    kept = sorted(range(len(groups)), key=lambda index: index > 0 and not groups[index].odd)[:_MOST_STACKS]
    rest = len(groups) - len(kept)
    return [groups[index] for index in sorted(kept)], f"… and {counted(rest, 'other stack')}" * (rest > 0)


def taken(stacks: Stacks) -> str:
    return f"stacks taken at {_clock(stacks.taken_at)}"


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def rank_states(ranks: Sequence[Rank]) -> list[tuple[str, str]]:
    """Returns each rank state with a phrase, commonest first: `254 running`, `2 failed (ranks 7, 12)`."""
    phrases: list[tuple[str, str]] = []
    for state, count in Counter(rank.state for rank in ranks).most_common():
        which = ranges(rank.rank for rank in ranks if rank.state == state)
        aside = f" ({'rank' if count == 1 else 'ranks'} {which})" if phrases else ""
        phrases.append((state, f"{count:,} {state}{aside}"))
    return phrases


def outcome(snapshot: Snapshot) -> list[str]:
    """Returns phrases for the variables and files that came back, and those that stay with the job."""
    claim, phrases = snapshot.claim, []
    kept = _kept(snapshot)
    if claim and claim.kernel and not claim.superseded:
        names = claim.names if claim.bound else claim.names or kept
        if claim.bound:
            phrases += [f"Returned {listed(names)} to {claim.kernel}"] * bool(names)
        elif not snapshot.state.finished:
            phrases.append(f"Will return {listed(claim.names) or 'its changes'} to {claim.kernel}")
        elif snapshot.state == State.SUCCEEDED and names:
            phrases.append(f"Ready for the next cell of {claim.kernel}: {listed(names)}")
        kept = [name for name in kept if not (phrases and name in names)]
    if kept and snapshot.state.finished:
        phrases.append(f"Kept {listed(kept)}")
    if snapshot.returned_files:
        phrases.append(f"{counted(snapshot.returned_files, 'file')} in the notebook's folder")
    if snapshot.artifact_count > snapshot.returned_files:
        phrases.append(counted(snapshot.artifact_count, "artifact"))
    return phrases


def _kept(job: Snapshot) -> list[str]:
    """Returns the names of the saved variables. A successful job in format 1 saved its `pull` names."""
    return list(job.kept or (job.pull if job.state == State.SUCCEEDED else ()))


def commands(shown: Shown) -> list[str]:
    """Returns the commands that the user may want to type next."""
    live = not shown.state.finished
    if isinstance(shown, SweepSnapshot):
        example = sorted(shown.trials, key=lambda trial: trial.state != State.FAILED)[:1]
        return [*(f"dtrain logs {trial.id}" for trial in example), *[f"dtrain cancel {shown.id}"] * live]
    useful = {"logs": True, "stacks": live and shown.stacks, "cancel": live, "download": shown.artifact_count}
    # Offer `pull` even after the variables are bound, since a saved card outlasts the kernel.
    pull = [f"dtrain pull {shown.id}"] if not live and _kept(shown) else []
    return [*pull, *(f"dtrain {verb} {shown.id}" for verb, is_useful in useful.items() if is_useful)]
