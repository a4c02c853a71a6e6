"""Reads a YAML file into sections that track which keys were read, so that the rest can be reported."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from ...errors import Refused
from .. import values
from ..files import read_text

_MOST_CHARACTERS = 128 << 10


def read_yaml(path: Path) -> Any:
    """Parses YAML. Numbers, dates and booleans stay text, so 1.10, 007 and `no` reach the job as typed."""
    text = read_text(path)
    if len(text) > _MOST_CHARACTERS:
        raise Refused(f"{path} is over 128 KiB, which is too large for a job file. Check the path.")
    if pasted := re.search(r"^ *(-|(- +)?\w+:)?\xa0", text, re.MULTILINE):  # YAML treats U+00A0 as text
        line = text.count("\n", 0, pasted.start()) + 1
        raise Refused(f"{path}, line {line}: a no-break space, as from a web page. Type a plain one.")
    try:
        builder = yaml.constructor.SafeConstructor()
        builder.yaml_constructors = builder.yaml_constructors | {
            f"tag:yaml.org,2002:{kind}": yaml.SafeLoader.construct_scalar
            for kind in ("int", "float", "bool", "timestamp", "value")
        }
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value]
        if len(documents) > 1:
            raise Refused(f"{path} holds {len(documents)} YAML documents. Give each job a file of its own.")
        _check(path, documents)
        return builder.construct_document(documents[0]) if documents else None
    except RecursionError:
        raise Refused(f"{path} is nested too deeply to be a job file.") from None
    except yaml.MarkedYAMLError as error:  # PyYAML's message quotes the line, which may hold a secret
        raise Refused(
            f"{path}, line {error.problem_mark.line + 1}: {error.problem}. Indent with spaces, and put "
            'a value that starts with a sign or holds a colon in straight quotes, as in image: "@image".'
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refused(f"{path}, line {line}: YAML can't hold U+{error.character:04X}. Delete it.") from None


def _check(path: Path, documents: list[Any]) -> None:
    """Refuses what PyYAML accepts: a repeated key, and aliases that expand hugely or contain themselves."""
    waiting, size = list(documents), 0
    while waiting:
        node = waiting.pop()
        if (size := size + len(node.value)) > _MOST_CHARACTERS:
            raise Refused(f"{path} is over 128 KiB once its aliases are written out. Check those.")
        if isinstance(node, yaml.ScalarNode):
            continue
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
            continue
        names = set()
        for key, value in node.value:
            waiting += [key, value]
            if isinstance(key, yaml.ScalarNode):
                if key.value in names:
                    line = key.start_mark.line + 1
                    raise Refused(f"{path}, line {line}: `{key.value}` is given twice. Keep one.")
                names.add(key.value)


class Section:
    """Wraps a YAML mapping. An empty key counts as absent, and an invalid one is added to `problems`."""

    def __init__(self, content: Any, name: str, problems: list[str]) -> None:
        if not isinstance(content, dict | None):
            problems.append(f"{name}: expected lines of `key: value`, indented below it.")
        pairs = content.items() if isinstance(content, dict) else ()
        self._left = {str(key): value for key, value in pairs if value not in (None, "", [], {})}
        self._name, self._problems = name, problems
        self._asked: list[str] = []
        self._parts: list[Section] = []
        self.written = bool(content)

    def name(self, key: str) -> str:
        return f"{self._name}.{key}".removeprefix(".")

    def take(self, key: str, parse: Callable[[Any], Any] = values.text) -> Any:
        """Returns a key's parsed value and marks it as read. As in ADS, `project_id` matches `projectId`."""
        self._asked.append(key)
        written = next((each for each in self._left if each.replace("_", "").lower() == key.lower()), None)
        try:
            return None if written is None else parse(self._left.pop(written))
        except ValueError as error:
            self._problems.append(f"{self.name(key)}: {error}")
            return None

    def section(self, key: str) -> Section:
        return self._part(self.take(key, lambda content: content), self.name(key))

    def sections(self, key: str) -> list[Section]:
        items = enumerate(self.take(key, _listed) or [])
        return [self._part(item, f"{self.name(key)}[{number}]") for number, item in items if item]

    def require(self, key: str, parse: Callable[[Any], Any] = values.text) -> Any:
        known = len(self._problems)
        if (value := self.take(key, parse)) is None and len(self._problems) == known:
            self._problems.append(f"{self.name(key)} is missing. Add it, or check its indentation.")
        return value

    def unread(self) -> Iterator[str]:
        """Yields a warning for each key, in this section or below it, that was never read."""
        for key in self._left:
            yield f"{self.name(key)} is not supported, so it has no effect.{values.suggest(key, self._asked)}"
        for part in self._parts:
            yield from part.unread()

    def _part(self, content: Any, name: str) -> Section:
        self._parts.append(Section(content, name, self._problems))
        return self._parts[-1]


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("expected a list, with a dash before each item.")
    return value
