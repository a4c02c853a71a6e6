"""Wraps a library's methods on their classes, so that the user's objects gain nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def around(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Returns a decorator for a function that is called in place of each named method that `owner` has.

    The function gets the original method, and then the call's arguments.
    """

    def decorate(handler: Callable[..., Any]) -> None:
        for name in names:
            if original := getattr(owner, name, None):
                setattr(owner, name, _wrapped(original, handler))

    return decorate


def listen(
    owner: Any,
    name: str,
    *,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
) -> None:
    """Calls `before` and `after` with the arguments of each call of a method, and ignores their errors."""

    @around(owner, name)
    def _(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if before:
            with suppress(Exception):
                before(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            with suppress(Exception):
                after(*args, **kwargs)
        return result


def _wrapped(original: Any, handler: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    return wrapper
