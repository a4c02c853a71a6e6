"""Reads and edits the settings files that users write."""

from __future__ import annotations

import io
import json
import os
import re
import shutil
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import Refused

if TYPE_CHECKING:
    from dotenv.parser import Binding

_LARGEST_FILE = 1 << 20


def read_text(path: Path) -> str:
    """Returns a small text file's content, with LF line ends. Raises `Refused` if it can't be read."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise Refused(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if len(data) > _LARGEST_FILE:
        raise Refused(f"{path} is over 1 MiB, which is too large for settings. Check the path.")
    try:
        text = data.decode(json.detect_encoding(data))  # any Unicode form: PowerShell writes UTF-16
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refused(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise Refused(f"{path} is not a text file in UTF-8. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


def read_dotenv(path: Path) -> list[Binding]:
    """Returns the lines of a .env file, parsed. Comments and bad lines have no key."""
    from dotenv.parser import parse_stream  # `dotenv_values` would log each bad line

    return list(parse_stream(io.StringIO(read_text(path))))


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


def edit_toml(path: Path, edit: Callable[[MutableMapping[str, Any]], None]) -> None:
    """Edits or creates a TOML file, and keeps its comments, encoding and line ends.

    `edit` is applied to a plain copy too, to check that tomlkit wrote what was meant.
    """
    import tomllib

    import tomlkit

    exists = path.exists()
    meant = read_toml(path) if exists else {}
    edit(meant)
    try:
        old = read_text(path) if exists else ""
        # End the last line, or tomlkit would append a new heading to it.
        document = tomlkit.parse(old and old.removesuffix("\n") + "\n")
        edit(document)
        text = document.as_string()
        faithful = tomllib.loads(text) == meant
    except (ValueError, tomlkit.exceptions.TOMLKitError):
        faithful = False
    if not faithful:
        raise Refused(
            f"{path} is laid out in a way that can't be edited safely, so it is unchanged. "
            "Give each profile its own heading, [profiles.NAME]."
        )
    try:
        before = path.read_bytes() if exists else b""
        encoding = json.detect_encoding(before)
        newline = "\r\n" if "\r\n" in before.decode(encoding) else "\n"
        _replace(path.resolve(), text.replace("\n", newline).encode(encoding))
    except OSError as error:
        raise Refused(f"{path} can't be written: {error.strerror}. It is unchanged.") from None


def _replace(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary.open("wb") as file:
            if path.exists():
                path.open("ab").close()  # fails for a read-only file, which a rename would overwrite
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
