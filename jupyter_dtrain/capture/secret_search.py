"""Searches code, configuration and values for unknown secrets, by their format or their label."""

from __future__ import annotations

import json
import re
import string
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..runtime.graph.value_paths import parts_of
from ..runtime.protocol.secret_shapes import find_secret, is_issued_token, kind_by_label, names_a_secret

# Matches the end of a secret's name, and its value, in Python, YAML, JSON, TOML, INI or a command line.
_LABELLED = re.compile(
    r"(?P<end>token|secret|key|pass(?:wo?r?d|phrase)?|pwd|auth(?:orization)?|credentials?|pat|webhook(?:_url)?)"
    r"""(?:["']?\]?(?:[ \t]*:[ \t]*str)?[ \t]*[:=]\s*(?:[>|]-?\s+)?"""
    r"""|(?P<apart>[ \t]+|["'],\s*(?:type=str,\s*)?(?:default=)?))"""
    r"""(?=(?P<quote>["']?)(?P<value>(?=[^\s"']*\d)[^\s"']{6,2000}))"""
)
_START_OF_LABEL = re.compile(r"""(?P<call>(?:getenv|\.get|setdefault)\(["'])?(?P<word>[\w-]*)\Z""")
# What comes before a name in `%env` or `!`, once IPython has translated the line.
_IN_MAGIC = re.compile(
    r""".*(?:(?P<env>run_line_magic\('(?:set_)?env', ["'])|\.(?:system|getoutput)\(.*)\Z"""
)
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # keeps the text's length
_STEP = re.compile(r"[\w-]+(?=['\"]?\]?$)")
_HOLDERS = {"_val", "_value", "value", "_secret_value", "default", "__dict__", "_content"}  # never labels
_MAX_OBJECTS = 20_000
_MAX_PARTS = 2000
_MANY_ROWS = 20
_MAX_TEXT_LENGTH = 20_000
_MAX_LINE_LENGTH = 300


class FoundSecret(NamedTuple):
    kind: str  # such as "a webhook"
    value: str
    place: str  # a line's number, or the path within a value


def in_text(text: str, is_python: bool = False) -> FoundSecret | None:
    """Returns the first secret in code, a configuration file or a command line."""
    found = find_secret(text) or next(_labelled(text, is_python), None)
    return found and FoundSecret(*found, str(text.count("\n", 0, text.index(found[1])) + 1))


def is_table(text: str) -> bool:
    """Returns whether JSON text is data in which `in_value` finds no secret, as opposed to settings."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):  # JSON Lines, for example
        return text.count("}\n{") > _MANY_ROWS
    return not any(in_value("", document))


def in_value(name: str, root: object) -> Iterator[FoundSecret]:
    """Yields the secrets among a value's strings.

    A long sequence is treated as data, in which any text may look like a secret. Only its first items are
    searched, and only for access tokens.
    """
    pending: deque[tuple[Any, str, str, bool]] = deque([(root, name, _label(name, ""), False)])
    seen = {id(root): root}
    while pending:
        value, path, label, is_data = pending.popleft()
        if type(value) is bytes and len(value) <= _MAX_TEXT_LENGTH and value.isascii():
            value = value.decode()
        if issubclass(type(value), str):
            if found := _in_string(label, str.__str__(value), is_data):
                yield FoundSecret(*found, path)
            continue
        parts = list(islice(parts_of(value), _MAX_PARTS)) if len(seen) < _MAX_OBJECTS else []
        if _are_rows(parts):
            parts, is_data = parts[: 5 * _MANY_ROWS], True
        before: object = None
        for step, part in parts:
            if type(part) not in (int, float, bool, type(None)) and step != ".keys()":
                is_text = issubclass(type(part), str)  # the same string may have a secret's label elsewhere
                if is_text or id(part) not in seen:
                    seen[id(part)] = part
                    is_flag = type(before) is str and before.startswith("--") and step[1].isdigit()
                    its_label = str(before) if is_flag else _label(step, label)
                    pending.append((part, path + step, its_label, is_data))
            before = part


def _are_rows(parts: list[tuple[str, Any]]) -> bool:
    """Returns whether `parts` are the rows of a column or table, and not a long list of arguments."""
    if len(parts) <= _MANY_ROWS or parts[0][0] != "[0]":
        return len(parts) == _MAX_PARTS
    return not any(type(part) is str and re.fullmatch(r"--[\w-]+(=.*)?", part) for _, part in parts)


def _label(step: str, outer: str) -> str:
    word = _STEP.search(step)
    if word and word[0] == "key" and names_a_secret(f"{outer}_key"):  # as in `config["wandb"]["key"]`
        return f"{outer}_key"
    return word[0] if word and not word[0].isdigit() and word[0] not in _HOLDERS else outer


def _in_string(label: str, text: str, is_data: bool) -> tuple[str, str] | None:
    if not 6 <= len(text) <= _MAX_TEXT_LENGTH:
        return None
    kind = "an access token" if is_issued_token(text) else kind_by_label(label, text)
    if is_data:
        return (kind, text) if kind == "an access token" and label.lower() != "key" else None
    if kind:
        return kind, text
    is_setting = text.startswith("-") or " " not in text  # such as `--token=…` or Hydra's `hub.token=…`
    return find_secret(text) or (next(_labelled(text, False), None) if is_setting and "=" in text else None)


def _labelled(text: str, is_python: bool) -> Iterator[tuple[str, str]]:
    for match in _LABELLED.finditer(text.translate(_ASCII_LOWER)):
        start = _START_OF_LABEL.search(text, max(0, match.start() - 80), match.end("end"))
        assert start
        is_flag, value = start["word"].startswith("--"), text[slice(*match.span("value"))]
        magic = is_python and _IN_MAGIC.match(_line_before(text, start.start("word")))
        if match["apart"] and not (is_flag or start["call"] or (magic and magic["env"])):
            continue
        if not match["quote"]:
            if is_python and not (is_flag or magic):  # an unquoted value is an expression, not a secret
                continue
            value = value.rstrip(",;}]")
        if kind := kind_by_label(start["word"], value):
            yield kind, value


def _line_before(text: str, place: int) -> str:
    return text[max(0, place - _MAX_LINE_LENGTH) : place].rpartition("\n")[2]
