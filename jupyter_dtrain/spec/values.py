"""Parses the values of flags.

Each parser accepts typed text, a Python or TOML value, or its own result. For anything else it raises a
`ValueError` that says what is expected.
"""

from __future__ import annotations

import keyword
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_ENVIRONMENT_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Matches 3M, but not 1H30M or 3M20S, where the other unit shows that M means minutes.
_MINUTES_OR_MONTHS = re.compile(rf"^[^hH]*?(?<![\d.]){_NUMBER}\s*M(?![A-Za-z])(?!\s*[\d.]+\s*[sS])")
_SECONDS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86_400),
    **dict.fromkeys(["w", "week", "weeks"], 604_800),
}


def suggest(word: str, known: Iterable[str], form: str = "{}") -> str:
    """Returns " Did you mean X?" for the closest known word, or "" if none is close."""
    return _did_you_mean(word.lower(), known, form, cutoff=0.65)


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Suggests a variable or file name as `suggest` does, but case-sensitively and skipping private names."""
    return _did_you_mean(name, (each for each in known if not each.startswith("_")), "`{}`", cutoff=0.7)


def _did_you_mean(word: str, known: Iterable[str], form: str, cutoff: float) -> str:
    import difflib

    close = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {form.format(close[0])}?" if close else ""


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected text, not a {type(value).__name__}.")
    if not str(value).strip() or "\0" in str(value):
        raise ValueError("expected some text.")
    return str(value)


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false.")
    return word in ("true", "yes", "on", "1")


def whole_number(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if re.fullmatch(r"\d{1,9}(\.0*)?", str(value).strip(), re.ASCII):
            number = int(float(str(value)))
            if least <= number <= most:
                return number
        raise ValueError(f"expected a whole number from {least} to {most}.")

    return parse


def one_of(choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = str(value).strip().lower().replace("_", "-")
        word = (aliases or {}).get(word, word)
        if word not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}.{suggest(word, choices)}")
        return word

    return parse


def duration(value: Any) -> float:
    """Parses a duration, such as `90m`, `1h30m` or `1:30:00`, into seconds."""
    if found := _MINUTES_OR_MONTHS.search(str(value)):
        count = float(found[1])
        raise ValueError(
            f"{found[1]}M could be minutes or months. Write {count:g}min, or days, as in {30 * count:g}d."
        )
    seconds = value.total_seconds() if isinstance(value, timedelta) else _seconds(str(value).strip().lower())
    if not 0 <= seconds < 1e10:
        raise ValueError(
            "expected a duration, such as 45s, 90m, 1h30m or 30d. The largest unit is w, for weeks."
        )
    return seconds


def _seconds(words: str) -> float:
    if re.fullmatch(_NUMBER, words):
        return float(words)
    if re.fullmatch(r"\d+:\d\d:\d\d", words):
        return float(sum(map(operator.mul, map(int, words.split(":")), (3600, 60, 1))))
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    if not re.fullmatch(f"(?:{part})+", words):
        return math.nan
    return sum(float(number) * _SECONDS.get(unit, math.nan) for number, unit in re.findall(part, words))


def positive_duration(value: Any) -> float:
    if (seconds := duration(value)) == 0:
        raise ValueError("expected a duration above zero, such as 90m.")
    return seconds


def age(value: Any) -> float:
    """Parses a duration that needs a unit. Read as seconds, `--older-than 30` would delete far too much."""
    if re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError(f"expected a duration with its unit, such as {value}d.")
    return duration(value)


def size(value: Any) -> int:
    """Parses a size into bytes. Every unit is binary, so 16G, 16GB and 16GiB are the same."""
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])i?)?(b?)", str(value).strip().lower())
    if not found or not 1 <= (amount := float(found[1]) * 1024 ** " kmgtp".index(found[2] or " ")) < 1e20:
        raise ValueError("expected a size, such as 512M, 16G or 16GiB.")
    return int(amount)


def capacity(value: Any) -> int:
    """Parses a size of memory or disk. It refuses one below 1 MiB, which can only be a forgotten unit."""
    if (amount := size(value)) < 1 << 20:
        raise ValueError(f"expected a size with its unit, such as {amount}G.")
    return amount


def format_size(amount: float) -> str:
    power = min(4, (int(amount).bit_length() - 1) // 10) if amount >= 1 else 0
    return f"{round(amount / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def cores(value: Any) -> float:
    found = re.fullmatch(rf"{_NUMBER}(m?)", str(value).strip())
    if not found or not 0 < float(found[1]) < 1e7:
        raise ValueError("expected a number of cores, such as 4, 0.5 or 500m.")
    return float(found[1]) / (1000 if found[2] else 1)


@dataclass(frozen=True)
class Range:
    request: float
    limit: float

    def __str__(self) -> str:
        return ":".join(f"{amount:.15g}" for amount in dict.fromkeys((self.request, self.limit)))


def matching(pattern: str, example: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not re.fullmatch(pattern, given := text(value).strip()):
            raise ValueError(f"expected {example}.")
        return given

    return parse


def request_and_limit(amount: Callable[[Any], float]) -> Callable[[Any], Range]:
    def parse(value: Any) -> Range:
        request, colon, limit = str(value).partition(":")
        both = Range(amount(request), amount(limit if colon else request))
        if both.request > both.limit:
            raise ValueError("the request is above the limit. Write REQUEST:LIMIT.")
        return both

    return parse


def variable_name(value: Any) -> str:
    if not isinstance(value, str) or not value.isidentifier() or keyword.iskeyword(value):
        raise ValueError("expected the name of a variable, such as model.")
    return value


def job_name(value: Any) -> str:
    name = text(value).strip()
    if name == "last" or len(name) > 100 or not name.isprintable():
        raise ValueError('expected a name on one line, of at most 100 characters, other than "last".')
    return name


def job_reference(value: Any) -> str:
    """Returns a job's id or name as it was typed, or the id of a `Job`."""
    return text(getattr(value, "id", value))


def partition(item: Any) -> tuple[Any, str, Any]:
    """Splits "K=V", or an item of a mapping, as `str.partition("=")` does."""
    return (item[0], "=", item[1]) if isinstance(item, tuple) else str(item).partition("=")


def assignment(value: Any) -> tuple[str, str]:
    """Parses an environment variable's name and value, from "K=V" or from an item of a mapping."""
    name, equals, content = partition(value)
    if not equals or not _ENVIRONMENT_NAME.fullmatch(str(name)) or "\0" in str(content):
        raise ValueError("expected NAME=VALUE, where NAME has only letters, digits and underscores.")
    return name, str(content).lower() if isinstance(content, bool) else str(content)


def secret(value: Any) -> tuple[str, str]:
    """Parses "NAME[=REF]" into a variable's name and a reference into the backend's secret store, or ""."""
    name, _, reference = partition(value)
    if not _ENVIRONMENT_NAME.fullmatch(str(name)):
        raise ValueError("expected the name of an environment variable, such as HF_TOKEN, and not its value.")
    return name, str(reference)


def placement(value: Any) -> tuple[str, str]:
    """Parses "PATH=SOURCE" into a path in the job and its source. A path alone is its own source."""
    path, equals, source = partition(value if isinstance(value, tuple) else text(value))
    path, source = text(path), text(source if equals else path)
    if "://" in path or os.path.normpath(path) in (".", "..", "/"):
        raise ValueError(
            "expected PATH=SOURCE, where PATH is a folder or file in the job, as in data=~/digits."
        )
    return os.path.normpath(os.path.expanduser(path)), source
