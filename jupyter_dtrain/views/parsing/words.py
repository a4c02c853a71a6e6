"""Splits a magic's line into words, and expands `{expression}` and `$name` in each.

IPython's own expansion won't do: one failure silently turns it off for the whole line, and values are
split at their spaces.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...spec.grid import Expanded

_VARIABLE = re.compile(r"\$([^\W\d]\w*)|\$\{([^\W\d]\w*)\}")
_ESCAPES = ("{{", "}}", "$$")
_CURLY_QUOTES = "\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}"
_KEEP_AS_TEXT = "To pass it as text, put it in single quotes."


@dataclass(frozen=True)
class Value:
    """Holds a word that was a single expansion, so that its value keeps its type."""

    value: Any


@dataclass(frozen=True)
class Joined:
    """Holds a word of the form `--flag={expression}`."""

    flag: str
    value: Any


Word = str | Value | Joined


def split(line: str, namespace: dict[str, Any], problems: list[str]) -> list[Word]:
    return [_join(parts) for parts in _Scanner(line, namespace, problems).words()]


def _join(parts: list[str | Value]) -> Word:
    if len(parts) == 1:
        return parts[0]
    texts = [part if isinstance(part, str) else str(part.value) for part in parts]
    start = "".join(texts[:-1])
    if isinstance(parts[-1], Value) and re.fullmatch(r"--[\w-]+=", start):
        return Joined(start[:-1], parts[-1].value)
    if any(isinstance(part, Value) and part.value is None for part in parts):
        flag = re.match(r"(--[\w-]+)=", start)
        return Joined(flag[1], None) if flag else Value(None)
    if isinstance(parts[-1], Value) and re.fullmatch(r"(--[\w-]+=)?\w+=", start):
        return Expanded("".join(texts), parts[-1].value)
    return "".join(texts)


class _Scanner:
    def __init__(self, line: str, namespace: dict[str, Any], problems: list[str]) -> None:
        self._line, self._namespace, self._problems = line, namespace, problems
        self._at = 0

    def words(self) -> Iterator[list[str | Value]]:
        while self._at < len(self._line):
            if self._line[self._at].isspace():
                self._at += 1
            elif self._line[self._at] == "#":
                return
            else:
                yield list(self._parts()) or [""]

    def _parts(self) -> Iterator[str | Value]:
        quote = ""
        while self._at < len(self._line) and (quote or not self._line[self._at].isspace()):
            character, pair = self._line[self._at], self._line[self._at : self._at + 2]
            if character == quote or (not quote and character in "'\""):
                quote = "" if quote else character
                self._at += 1
            elif quote != "'" and (
                pair in _ESCAPES or pair in ('\\"', "\\$", "\\{") or (pair == "\\ " and not quote)
            ):
                yield pair[1]
                self._at += 2
            elif quote != "'" and (variable := _VARIABLE.match(self._line, self._at)):
                self._at = variable.end()
                yield self._evaluate(variable[1] or variable[2], variable[0])
            elif quote != "'" and character == "{":
                yield self._braces()
            else:
                if not quote and character in _CURLY_QUOTES:
                    self._problems.append(f"{character} is a curly quote. Type straight ones: \" or '.")
                yield character
                self._at += 1
        if quote:
            self._problems.append(f"A quote ({quote}) is never closed. Add the closing one.")

    def _braces(self) -> Value:
        """Evaluates the text up to the first closing brace that makes it a valid expression."""
        start = self._at
        for closing in re.finditer("}", self._line[start:]):
            expression = self._line[start + 1 : start + closing.start()].strip()
            try:
                compile(expression, "<flags>", "eval")
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue
            self._at = start + closing.end()
            return self._evaluate(expression, f"{{{expression}}}")
        self._at = self._line.find("}", start) + 1 or len(self._line)
        self._problems.append(
            f"{self._line[start : self._at]} is not a Python expression in braces. {_KEEP_AS_TEXT}"
        )
        return Value(None)

    def _evaluate(self, expression: str, typed: str) -> Value:
        try:
            return Value(eval(expression, self._namespace))
        except Exception as error:
            self._problems.append(
                f"{typed} can't be expanded: {type(error).__name__}: {error}. {_KEEP_AS_TEXT}"
            )
            return Value(None)
