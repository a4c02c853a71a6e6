"""Defines our errors. Each says what happened, where, and what to type next. Ships in every bundle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])


class DTrainError(Exception):
    """Serves as the base of every error that jupyter-dtrain raises."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback through our own frames.
        text = "\n\n".join([str(self), *getattr(self, "__notes__", ())])
        return f"\x1b[31m{type(self).__name__}\x1b[0m: {text}".split("\n")


class Refused(DTrainError):
    """Raised when something is wrong with what the user asked for, so that nothing was launched."""

    def __init__(self, message: str, problems: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems) or [message]

    @classmethod
    def raise_for(cls, problems: Iterable[str]) -> None:
        """Raises one error that lists all the problems, if there are any."""
        found = list(dict.fromkeys(problems))
        if len(found) == 1:
            raise cls(found[0]) from None
        if found:
            listed = "\n".join("  - " + problem.replace("\n", "\n    ") for problem in found)
            raise cls(f"{len(found)} things need fixing:\n{listed}", found) from None


class JobFailed(DTrainError):
    """Raised when a job that was waited for has failed or was cancelled."""


class WaitTimeout(DTrainError, TimeoutError):
    """Raised when a wait runs out of time. The job keeps running."""


class Interrupted(KeyboardInterrupt):
    """Raised for an interrupt. IPython shows its message about the job in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}".removesuffix(": ")]


def public_api(function: Function) -> Function:
    """Decorates a public function, so that the traceback of our errors and interrupts ends at the caller."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (DTrainError, Interrupted) as error:
            error.__traceback__, error.__suppress_context__ = None, True
            raise
        except KeyboardInterrupt:
            raise Interrupted from None

    return call  # type: ignore[return-value]
