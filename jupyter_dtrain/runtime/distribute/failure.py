"""Carries an exception from one rank to the others, which then raise it too."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from typing import Any, NamedTuple

_OUR_FOLDER = os.path.dirname(__file__)


class Failure(NamedTuple):
    """Holds an exception in a form that every rank can load."""

    content: bytes
    text: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        """Returns as much of the error as can be pickled, and at least its message and a base class."""
        whole = _WithoutInit(type(error), error.args, vars(error))
        plain = (_WithoutInit(kind, (str(error),), {}) for kind in type(error).__mro__)
        forms = (error, whole, whole._replace(attributes={}), *plain)
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OUR_FOLDER)]
        text = "Raised on another rank:\n" + "".join(report.format()).rstrip()
        return cls(next(filter(None, map(pickled, forms))), text)

    def error(self) -> Exception:
        """Returns a copy of the exception, with the other rank's traceback attached."""
        error: Exception = pickle.loads(self.content)
        if hasattr(error, "add_note"):  # from Python 3.11; a note is shown last, where users look
            error.add_note(self.text)
        else:
            error.__cause__ = RuntimeError(self.text)
        return error


def pickled(value: object) -> bytes | None:
    """Returns the value's pickle, or None if that can't be made or loaded."""
    with contextlib.suppress(Exception):
        pickle.loads(content := pickle.dumps(value))
        return content
    return None


class _WithoutInit(NamedTuple):
    """Pickles an exception whose `__init__` does not take its `args`."""

    kind: type
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce_ex__(self, protocol: object) -> Any:
        return _new_error, (self.kind, self.args), self.attributes


def _new_error(kind: Any, args: tuple[Any, ...]) -> object:
    error = kind.__new__(kind)
    error.args = args
    return error
