"""Joins the traceback of a Ray or Dask task to its driver's, as if the task had been an ordinary call."""

from __future__ import annotations

import re
from traceback import FrameSummary, TracebackException

_HEADING = "Traceback (most recent call last):"
_FRAME = re.compile(r'^  File "([^"]+)", line (\d+), in (\S+)\n(?:    (.*))?', re.MULTILINE)
_ENGINES_OWN = re.compile(r"-packages/(ray|dask|distributed|tornado|tblib)/|^python/ray/")


def report_of(error: BaseException) -> TracebackException:
    """Returns the joined traceback. Dask re-raises with the task's frames, but Ray has them only as text."""
    report = TracebackException.from_exception(error)
    text, cause = "", error
    while inner := _wrapped_by(cause):
        text, cause = vars(cause).get("traceback_str") or text or str(cause), inner
    if cause is not error:
        frames = [*report.stack, *_frames_in(text)]
        report = TracebackException(type(cause), cause, None)
        report.__cause__ = report.__context__ = None
        report.stack[:] = frames
    report.stack[:] = [frame for frame in report.stack if not _ENGINES_OWN.search(frame.filename)]
    return report


def _wrapped_by(error: BaseException) -> BaseException | None:
    if not any(kind.__module__.startswith("ray.") for kind in type(error).__mro__):
        return None
    of_training = list(vars(error).get("worker_failures", {}).values())
    candidates = (vars(error).get("cause"), vars(error).get("_base_exc"), *of_training)
    return next((each for each in candidates if isinstance(each, BaseException)), None)


def _frames_in(text: str) -> list[FrameSummary]:
    found = _FRAME.findall(text.rpartition(_HEADING)[2])
    return [FrameSummary(file, int(number), name, line=line or None) for file, number, name, line in found]
