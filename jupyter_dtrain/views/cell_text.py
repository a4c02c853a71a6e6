"""Mends the ways of writing a `%%dtrain` cell that IPython alone would reject or misread."""

from __future__ import annotations

import re

_MAGIC = re.compile(r"%%dtrain\b")


def tidy(lines: list[str]) -> list[str]:
    """Allow comments above the magic, a continued line and an empty body. Lines keep their numbers."""
    start = next((index for index, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)
    if start is None or not _MAGIC.match(lines[start]):
        return lines
    end = start
    while lines[end].rstrip().endswith("\\") and end + 1 < len(lines):
        end += 1
    joined = " ".join(line.rstrip().removesuffix("\\") for line in lines[start : end + 1])
    return [joined + "\n", *(["\n"] * end + lines[end + 1 :] or ["\n"])]


def first_line_of_body(raw: str) -> int:
    """IPython has dropped any blank lines at the top, but the user still sees and counts them."""
    return 2 + raw[: len(raw) - len(raw.lstrip())].count("\n")


def assigns_magic(raw: str) -> bool:
    return bool(re.search(r"=\s*%dtrain\b", raw))
