"""Sorts words into flags, positional words and the program's arguments. It collects all mistakes."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...spec.flags import Flag
from ...spec.grid import Expanded
from .words import Joined, Value, Word

if TYPE_CHECKING:
    from ...capture import Cell

_FLAG = re.compile(r"[-–—]-?[A-Za-z][\w-]*(=.*)?|--", re.DOTALL)  # chat programs turn -- into a dash
_BOOLEAN = ("true", "false")


@dataclass
class Command:
    """Holds what was typed after a verb."""

    problems: list[str]  # mistakes are collected here, to be reported together
    dropped: bool  # whether an expansion gave None or an empty list, so that a word may be missing
    words: list[Any] = field(default_factory=list)  # the positional arguments
    flags: dict[str, Any] = field(default_factory=dict)  # a repeatable flag's value is a list
    rest: list[str] = field(default_factory=list)  # the words after "--"
    unknown: list[str] = field(default_factory=list)  # unrecognised flags, as typed
    cell: Cell | None = None


def parse(words: Sequence[Word], lookup: Callable[[str], Flag | None], problems: list[str]) -> Command:
    command = Command(problems, dropped=any(map(_is_nothing, words)))
    queue = deque(words)
    while queue:
        word = queue.popleft()
        if word == "--":
            command.rest = _program_arguments(queue)
            break
        if isinstance(word, Value) and isinstance(word.value, list | tuple):
            queue.extendleft(Value(item) for item in reversed(word.value))
        elif isinstance(word, Value) and isinstance(word.value, str) and _FLAG.fullmatch(word.value):
            queue.appendleft(word.value)
        elif isinstance(word, Value):
            command.words += [] if word.value is None else [word.value]
        elif is_flag(word):
            _take_flag(word, queue, lookup, command)
        else:
            command.words.append(word)
    return command


def by_name_or_letter(flags: Mapping[str, Flag], typed: str) -> Flag | None:
    if typed.startswith("--"):
        return flags.get(typed[2:].replace("_", "-"))
    return next((each for each in flags.values() if each.short == typed[1:]), None)


def _take_flag(
    word: str | Joined, queue: deque[Word], lookup: Callable[[str], Flag | None], command: Command
) -> None:
    typed, equals, value = (word.flag, "=", word.value) if isinstance(word, Joined) else word.partition("=")
    if isinstance(word, Expanded):
        value = Expanded(value, word.value)
    flag = lookup(typed)
    follows = not equals and bool(queue) and not is_flag(queue[0])
    if flag is None:
        if follows:  # skip the unknown flag's value, which would otherwise be reported too
            queue.popleft()
        command.unknown.append(typed)
        return
    if flag.kind == "pairs":
        pair: list[Any] = [value] if equals else []
        pair += [queue.popleft() for _ in range(min(2 - len(pair), len(queue)))]
        if len(pair) < 2 or not str(plain(pair[0])).isidentifier():
            command.problems.append(f"{typed} needs a variable's name and its value, as in {typed} lr 0.1.")
        else:
            command.flags.setdefault(flag.name, {})[plain(pair[0])] = pair[1]  # a `Value` is not parsed again
        return
    if flag.kind == "switch" and not equals:
        value = plain(queue.popleft()) if follows and _is_boolean(queue[0]) else True
    elif follows:
        value = plain(queue.popleft())
    elif not equals:
        command.problems.append(f"{typed} needs a value, as in {typed} {flag.metavar}.")
        return
    if value is None:
        return
    if not flag.repeats:
        command.flags[flag.name] = value
        return
    command.flags.setdefault(flag.name, []).append(value)
    while flag.kind == "names" and queue and isinstance(queue[0], str) and re.fullmatch(r"[\w,]+", queue[0]):
        command.flags[flag.name].append(queue.popleft())


def is_flag(word: Word) -> bool:
    return isinstance(word, Joined) or (isinstance(word, str) and bool(_FLAG.fullmatch(word)))


def _is_nothing(word: Word) -> bool:
    value = plain(word)
    return all(item is None for item in value) if isinstance(value, list | tuple) else value is None


def _is_boolean(word: Word) -> bool:
    value = plain(word)
    return value is None or str(value).lower() in _BOOLEAN


def plain(word: Word) -> Any:
    return word if isinstance(word, str) else word.value


def _program_arguments(words: Iterable[Word]) -> list[str]:
    texts: list[str] = []
    after_flag = False
    for word in words:
        value = plain(word)
        if value is None and after_flag and isinstance(word, Value):
            texts.pop()
        prefix = f"{word.flag}=" if isinstance(word, Joined) else ""
        items = value if isinstance(value, list | tuple) else [value]
        texts += [f"{prefix}{item}" for item in items if item is not None]
        after_flag = isinstance(word, str) and is_flag(word) and "=" not in word
    return texts
