"""Describes an exception or a dead process in the notebook's terms: by cell and line, without our frames."""

from __future__ import annotations

import linecache
import os
import re
import signal
from pathlib import Path
from traceback import FrameSummary, TracebackException
from typing import Any

from ..protocol.events import SECONDARY
from ..protocol.launch import ENGINES, ROOT
from ..protocol.manifest import read_manifest
from ..system.log_masking import Masker
from . import error_patterns
from .stack_collector import parse_dump

OUR_FOLDER = str(Path(__file__).parents[2])
_FRAME = re.compile(r'File "([^"]+)", line (\d+)(?:,? in (\S+))?')
_OUR_MODULE = re.compile(r"(?m)^jupyter_dtrain\.[\w.]+\.(?=\w+: )")  # before the name of one of our errors
# Any other signal, such as a segfault, is the process's own fault and would recur in a retry.
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_CHILD_KILLED = re.compile(rf"ProcessExitedException: .* with signal ({'|'.join(_FROM_OUTSIDE)})")
_CHILD_CRASHED = re.compile(r"ProcessExitedException: .* with (signal SIGABRT|exit code)")
# No library reports a lost peer as one of these errors. Any other error may be due to a lost peer.
_OWN_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, MemoryError, NameError),
    *(SyntaxError, TypeError, ValueError, FileNotFoundError, NotImplementedError, RecursionError),
)
_MEMORY_HINT = "Use a smaller batch or model, or fewer --procs on each node."
_KERAS_HINT = (
    "Keras 3's fit does not work across several workers. Keras 2's does: add "
    "--pip tf-keras --env TF_USE_LEGACY_KERAS=1, and use tf.keras. Or write the training loop yourself."
)
_LONGEST_CAUSE = 300
_LONGEST_TRACEBACK = 16_000

_HEADING = "Traceback (most recent call last)"
_RAY_FRAME = re.compile(r'^  File "([^"]+)", line (\d+), in (\S+)\n(?:    (.*))?', re.MULTILINE)
_ENGINES_OWN = re.compile(r"-packages/(ray|dask|distributed|tornado|tblib)/|^python/ray/")


class FailureDescriber:
    def __init__(self, bundle: Path, root: Path, masker: Masker) -> None:
        manifest = read_manifest(bundle)
        self._cells = {str(bundle / path): label for path, label in manifest["labels"].items()}
        self._root, self._cwd, self._masker = str(root) + os.sep, root / manifest["cwd"], masker

    def exception(self, rank: int, error: BaseException) -> dict[str, Any]:
        """Returns the fields of the failure event for an exception in a rank."""
        is_driver = os.environ.get("DTRAIN_FRAMEWORK") in ENGINES
        report = _engine_traceback(error) if is_driver else TracebackException.from_exception(error)
        self._drop_our_frames(report)
        # Work on the text, since torch's spawn and DataLoader quote their child's traceback in the message.
        text = self._masker.mask(_OUR_MODULE.sub("", "".join(report.format()).rstrip()))
        message = self._masker.mask(_OUR_MODULE.sub("", "".join(report.format_exception_only()).strip()))
        quotes_child = _HEADING in message or isinstance(error, SyntaxError)
        cause = message.splitlines()[-1 if quotes_child else 0]
        place = self._last_place(text)
        out_of_memory = isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__
        secondary = error_patterns.reports_lost_peer(message)
        hint = _KERAS_HINT if _is_keras_3_on_workers(text) else error_patterns.gpu_hint(message)
        return {
            "summary": f"rank {rank} failed{place}: {_shorten(cause, _LONGEST_CAUSE)}",
            "traceback": _shorten(_FRAME.sub(self._relabel, text), _LONGEST_TRACEBACK),
            "hint": _MEMORY_HINT if out_of_memory else hint,
            SECONDARY: secondary,
            "called_exit": isinstance(error, SystemExit),
            "killed": bool(_CHILD_KILLED.search(message)),
            "probe": secondary or not (out_of_memory or _is_own_error(error)),
            **error_patterns.timeout_failure(rank, place, message),
        }

    def death(
        self, rank: int, code: int, crash_dump: str, out_of_memory: bool, output: str = ""
    ) -> dict[str, Any]:
        """Describes a rank that ended without a report, from faulthandler's dump and its last output."""
        if code == -signal.SIGKILL and out_of_memory:
            summary = f"rank {rank} ran out of memory and was killed by the system (SIGKILL)"
            return {"summary": summary, "hint": _MEMORY_HINT}
        stack = self._crashed_stack(crash_dump)
        place = self._last_place(stack)
        failure: dict[str, Any] = {
            "summary": f"rank {rank} was killed by {signal_name(-code)}{place}",
            "traceback": _shorten(self._masker.mask(_FRAME.sub(self._relabel, stack)), _LONGEST_TRACEBACK),
            "killed": killed_from_outside(code),
            "probe": True,
        }
        if code == -signal.SIGKILL:
            failure["hint"] = "Something outside the job killed it; often that is for lack of memory."
        elif code > 0:
            failure["summary"] = f"rank {rank} exited with code {code}"
            failure["hint"] = f"Its log may say why: dtrain logs --rank {rank}"
        return explained_by(output, failure, rank, place) if may_explain_itself(code) else failure

    def _crashed_stack(self, dump: str) -> str:
        # A native thread, such as NCCL's watchdog, has no stack in the dump. The main thread comes last.
        current = dump.partition("Current thread")[2].partition("\n\n")[0]
        frames = parse_dump(current) or parse_dump(dump.rpartition("Thread 0x")[2])
        frames = [frame for frame in frames if not frame.file.startswith(OUR_FOLDER)]
        while frames and not self.label(frames[0].file):
            del frames[0]
        lines = [
            f'  File "{file}", line {line}, in {name}\n    {linecache.getline(file, line).strip()}'
            for file, line, name in frames
        ]
        return "\n".join(["Stack at the crash (most recent call last):", *lines]) if lines else ""

    def _drop_our_frames(self, report: TracebackException) -> None:
        frames = [frame for frame in report.stack if not frame.filename.startswith(OUR_FOLDER)]
        start = next((index for index, frame in enumerate(frames) if self.label(frame.filename)), 0)
        report.stack[:] = [
            frame for frame in frames[start:] if not frame.filename.endswith("/lib/__main__.py")
        ]
        for other in (report.__cause__, report.__context__, *(getattr(report, "exceptions", None) or ())):
            if other:
                self._drop_our_frames(other)

    def label(self, file: str) -> str | None:
        """Returns the user's name for a file, such as `cell 3`, or None if it is not the job's."""
        if file in self._cells:
            return str(self._cells[file])
        _, is_shipped, within = file.rpartition(f"/{ROOT}/")  # a task may have run on another node
        file = self._root + within if is_shipped else file
        return os.path.relpath(file, self._cwd) if file.startswith(self._root) else None

    def _last_place(self, text: str) -> str:
        """Returns a traceback's innermost line of the job's own code, as " in cell 3, line 2", or ""."""
        for file, line, _ in reversed(_FRAME.findall(text)):
            if label := self.label(file):
                return f" in {label}, line {line}"
        return ""

    def _relabel(self, frame: re.Match[str]) -> str:
        file, line, function = frame.groups()
        label = self.label(file)
        if label is None:
            return frame.group()
        place = label[0].upper() + label[1:] if label.startswith("cell") else label
        return f"{place}, line {line}" + (f", in {function}" if function not in (None, "<module>") else "")


def may_explain_itself(code: int) -> bool:
    """Tells whether a process with this exit status chose to end, and so may have printed why."""
    return code > 0 or code == -signal.SIGABRT


def has_crashed_child(failure: dict[str, Any]) -> bool:
    """Tells whether a failure only says that a rank's child ended, so that the cause is in its output."""
    return bool(_CHILD_CRASHED.search(failure.get("traceback", "")))


def explained_by(output: str, failure: dict[str, Any], rank: int, place: str = "") -> dict[str, Any]:
    """Returns the failure with details from the last output of a process that a native library ended."""
    lines = error_patterns.last_lines(output)
    message, error = "\n".join(lines), error_patterns.uncaught_error(lines)
    timeout = error_patterns.timeout_failure(rank, place, message)
    amended = {**failure, SECONDARY: error_patterns.reports_lost_peer(message), **timeout}
    if error and not amended.get("timed_out"):
        amended["summary"] += f": {_shorten(error, _LONGEST_CAUSE)}"
    if error or amended[SECONDARY]:
        parts = (failure.get("traceback"), f"Its last lines:\n{_shorten(message, _LONGEST_TRACEBACK)}")
        amended["traceback"] = "\n\n".join(filter(None, parts))
    return amended


def _is_own_error(error: BaseException) -> bool:
    """Tells whether the error, and each one that led to it, is plainly a fault of the code."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return all(type(each).__module__ == "builtins" and isinstance(each, _OWN_ERRORS) for each in chain)


def _is_keras_3_on_workers(traceback_text: str) -> bool:
    distributed = "PerReplica" in traceback_text or "ParameterServerStrategy" in traceback_text
    return distributed and "/keras/src/" in traceback_text and "TF_CONFIG" in os.environ


def killed_from_outside(code: int) -> bool:
    """Tells whether an exit status shows a signal from outside. If so, `--retries` tries again."""
    return any(-code == signal.Signals[name] for name in _FROM_OUTSIDE)


def signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    except ValueError:
        return f"signal {number}"


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def _engine_traceback(error: BaseException) -> TracebackException:
    """Joins the traceback of a Ray or Dask task to its driver's, as if the task had been an ordinary call.

    Dask re-raises a task's exception with its frames. Ray wraps it, and has the frames only as text.
    """
    report = TracebackException.from_exception(error)
    text, cause = "", error
    while inner := _wrapped_by(cause):
        text, cause = vars(cause).get("traceback_str") or text or str(cause), inner
    if cause is not error:
        frames = [*report.stack, *_frames_in_ray_text(text)]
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


def _frames_in_ray_text(text: str) -> list[FrameSummary]:
    found = _RAY_FRAME.findall(text.rpartition(_HEADING)[2])
    return [FrameSummary(file, int(number), name, line=line or None) for file, number, name, line in found]
