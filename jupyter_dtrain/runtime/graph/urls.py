"""Finds the local path inside a URL such as `sqlite:///tuning.db`, `file:./mlruns` or `zip://*::data.zip`."""

from __future__ import annotations

import re

_DATABASE = r"(?:sqlite|duckdb)(?:\+\w+)?:///(?:file:)?"
_FILE = r"(?:file|local):(?://(?:localhost(?=/))?)?"
_CHAINED = r"(?:\w+(?:://[^\s:]*)?::)"  # as fsspec writes a cache or an archive
_URL = re.compile(rf"({_CHAINED}*(?:{_DATABASE}|{_FILE})|{_CHAINED}+)([^?\n]*)(\?.*)?")

IN_TEXT = re.compile(rf"""\b(?:{_DATABASE}|{_FILE})[^\s'",]+""")


def split_url(text: str) -> tuple[str, str, str]:
    """Returns what comes before the path, the path, and what follows it. Any other text is all path."""
    found = _URL.fullmatch(text) if ":" in text[:32] and len(text) < 1024 else None
    return (found[1], found[2], found[3] or "") if found else ("", text, "")


def is_database_url(text: str) -> bool:
    return bool(re.match(rf"{_DATABASE}[^:?]", text))
