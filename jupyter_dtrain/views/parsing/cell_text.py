"""Rewrites the forms of a `%%dtrain` cell that IPython alone would reject or misread."""

from __future__ import annotations

import re

_MAGIC = re.compile(r"%%dtrain\b")
_BEFORE_COMMENT = re.compile(r"""(?:\\.|'[^']*'|"[^"]*"|[^#]|(?<=\S)#)*""")
_NO_BODY = "#\n"  # not a blank line, which in a terminal would end the cell before its body is typed


def tidy(lines: list[str]) -> list[str]:
    """Rewrites a cell to allow comments on top, continued lines and no body. Line numbers are kept."""
    start = next((index for index, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)
    if start is None or not _MAGIC.match(lines[start]):
        return lines
    end = start
    while _continues(lines[end]) and end + 1 < len(lines):
        end += 1
    joined = " ".join(_without_comment(line).removesuffix("\\") for line in lines[start : end + 1])
    return [joined + "\n", *["\n"] * end, *(lines[end + 1 :] or [_NO_BODY])]


def _continues(line: str) -> bool:
    return line.rstrip().endswith("\\") or _without_comment(line).endswith("\\")


def _without_comment(line: str) -> str:
    code: str = _BEFORE_COMMENT.findall(line)[0]
    return code.rstrip()


def has_body(cell: str) -> bool:
    return cell.strip() not in ("", _NO_BODY.strip())


def first_line_of_body(raw: str) -> int:
    """Returns the body's line number, counting the leading blank lines that IPython drops."""
    return 2 + raw[: len(raw) - len(raw.lstrip())].count("\n")


def assigns_magic(raw: str) -> bool:
    return bool(re.search(r"=\s*%dtrain\b", raw))
