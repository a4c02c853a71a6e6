"""Reads the files that people type, however their editor saved them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Any

from ..errors import Refused

LARGEST_FILE = 1 << 20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise Refused(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if len(data) > LARGEST_FILE:
        raise Refused(f"{path} is over 1 MiB, which is too large for settings. Check the path.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refused(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise Refused(f"{path} is not a text file in UTF-8. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Refused(f"{path} is nested too deeply to be settings.") from None
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rstrip(")").rpartition(" (at ")
        if place == "end of document":
            place = f"line {len(text.splitlines())}"
        fix = 'Write each setting as key = value, with text in straight quotes, as in timeout = "2h".'
        raise Refused(f"{path}, {place}: {cause}. {fix}") from None
