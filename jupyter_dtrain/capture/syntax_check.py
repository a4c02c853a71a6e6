"""Refuses code whose syntax is too new for the nodes' Python, if their version is known."""

from __future__ import annotations

import ast
import io
import json
import subprocess
import tokenize
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ..errors import Refused
from ..runtime.graph.source import compile_quietly

if TYPE_CHECKING:
    from .captured import Captured

OLDEST_PYTHON = (3, 9)
Fault = tuple[str, int, str]  # label, line, cause

_PARSE = """
import ast, json, sys
faults = []
for label, text in json.load(sys.stdin).items():
    try:
        ast.parse(text)
    except SyntaxError as error:
        faults.append((label, error.lineno or 1, error.msg))
print(json.dumps([sys.version_info[:2], faults]))
"""


def check_syntax(captured: Captured, version: tuple[int, int] | None, interpreter: str | None) -> None:
    """Refuses code that `interpreter` can't parse. With no interpreter, this Python emulates `version`."""
    sources = dict(_sources(captured))
    if interpreter:
        version, faults = _check_with(interpreter, sources)
    else:
        assert version
        faults = [fault for label, text in sources.items() for fault in _faults(label, text, version)]
    python = "Python " + ".".join(map(str, version))
    if version < OLDEST_PYTHON:
        raise Refused(f"The nodes have {python}, and a job needs 3.9 or newer. Choose another for them.")
    Refused.raise_for(
        f"{label}, line {line}: the nodes' {python} can't read this ({cause}). Rewrite it, or give them a "
        "newer Python.\n    " + "".join(sources[label].split("\n")[line - 1 : line]).strip()
        for label, line, cause in faults
    )


def _sources(captured: Captured) -> Iterator[tuple[str, str]]:
    labels, seen = captured.manifest["labels"], set[str]()
    texts = [(labels.get(name, name).capitalize(), text) for name, text in captured.cells.items()]
    for name, file in captured.files.items():
        if file.suffix == ".py":
            try:
                with tokenize.open(file) as opened:
                    texts.append((name, opened.read()))
            except (OSError, SyntaxError, ValueError):
                continue
    for label, text in texts:
        while label in seen:  # one cell's definitions may be in several files
            label += " "
        seen.add(label)
        try:
            compile_quietly(text, label, ast.PyCF_ONLY_AST)
        except (SyntaxError, ValueError):  # the kernel can't parse the file either, so never imported it
            continue
        yield label, text


def _check_with(interpreter: str, sources: Mapping[str, str]) -> tuple[tuple[int, int], list[Fault]]:
    try:
        command = [interpreter, "-I", "-W", "ignore", "-c", _PARSE]
        reply = subprocess.run(command, input=json.dumps(sources).encode(), capture_output=True, timeout=60)
        (major, minor), faults = json.loads(reply.stdout)
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired):
        raise Refused(f"{interpreter} does not work as Python 3. Give another to --python.") from None
    return (major, minor), faults


def _faults(label: str, text: str, version: tuple[int, int]) -> Iterator[Fault]:
    try:
        ast.parse(text, feature_version=version)
    except SyntaxError as error:
        yield label, error.lineno or 1, error.msg
    if version < (3, 12):
        yield from ((label, line, "this f-string needs Python 3.12") for line in _new_f_strings(text))


def _new_f_strings(text: str) -> Iterator[int]:
    """Yields the lines of f-strings that need Python 3.12, which `feature_version` lets pass."""
    quotes: list[str] = []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        kind = tokenize.tok_name[token.type]
        if kind == "FSTRING_END":
            quotes.pop()
        elif quotes and kind != "FSTRING_MIDDLE":
            breaks_line = kind == "NL" and len(quotes[-1]) == 1
            if breaks_line or kind == "COMMENT" or any(mark in token.string for mark in ("\\", *quotes)):
                yield token.start[0]
        if kind == "FSTRING_START":
            quotes.append(token.string.lstrip("fFrR"))
