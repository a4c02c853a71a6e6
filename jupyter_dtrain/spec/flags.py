"""Declares flags as dataclass fields. One declaration gives a flag its parser, help text and TOML key."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from ..errors import Refused
from . import values

Kind = Literal["value", "switch", "list", "names", "mapping", "pairs"]


@dataclass(frozen=True)
class Flag:
    name: str  # as typed, without the dashes
    metavar: str
    help: str
    parse: Callable[[Any], Any] = values.text
    kind: Kind = "value"
    group: str = ""  # the heading in --help. A backend's flags are listed under the backend.
    choices: tuple[str, ...] = ()  # offered by completion
    short: str = ""
    path: bool = False  # the value is a path, which in a TOML file is relative to that file
    adds: bool = False  # adds to the value from weaker settings, instead of replacing it
    private: bool = False  # the value may be a secret, so errors never repeat it
    credential: str = ""  # an environment variable that later processes read; the value is never stored
    field: str = ""

    @property
    def repeats(self) -> bool:
        return self.kind in ("list", "names", "mapping")

    def convert(self, raw: Any) -> Any:
        if not self.repeats:
            return self.parse(raw)
        items = self.items(raw)
        if self.kind == "names":
            items = [name for item in items for name in re.split(r"[,\s]+", str(item)) if name]
            return tuple(dict.fromkeys(map(self.parse, items)))
        return (dict if self.kind == "mapping" else tuple)(map(self.parse, items))

    def items(self, raw: Any) -> list[Any]:
        """Returns a raw value as a list of items, as if the flag had been repeated for each."""
        if self.kind == "mapping" and isinstance(raw, Mapping):
            return [item for item in raw.items() if item[1] is not None]
        if self.repeats and isinstance(raw, list | tuple | set):
            return [item for each in raw if each is not None for item in self.items(each)]
        return [raw]


def flag(metavar: str, help: str, default: Any = None, *, name: str = "", **traits: Any) -> Any:
    """Declares a dataclass field as a flag. With no metavar, it is a switch."""
    if not metavar:
        traits.update(kind="switch", parse=values.switch)
    declared = Flag(name, metavar, help, **traits)
    if declared.kind == "mapping":
        return dataclasses.field(default_factory=dict, hash=False, metadata={"flag": declared})
    return dataclasses.field(default=() if declared.repeats else default, metadata={"flag": declared})


def flags_of(*classes: Any) -> dict[str, Flag]:
    """Returns the flags that these dataclasses declare, by flag name."""
    found = (
        dataclasses.replace(declared, name=declared.name or spelled(field.name), field=field.name)
        for cls in classes
        for field in dataclasses.fields(cls)
        if (declared := field.metadata.get("flag"))
    )
    return {declared.name: declared for declared in found}


def spelled(key: str) -> str:
    """Converts a Python name, such as `env_file` or `as_`, to a flag's name."""
    return key.strip("_").replace("_", "-")


def find(flags: Mapping[str, Flag], key: str) -> Flag | None:
    """Looks a flag up by its name, or by its field's name where that differs."""
    name = spelled(key)
    return flags.get(name) or next((each for each in flags.values() if spelled(each.field) == name), None)


def convert_all(
    flags: Mapping[str, Flag],
    given: Mapping[str, Any],
    problems: list[str],
    form: str = "--{}",
    where: str = "",
) -> dict[str, Any]:
    """Returns parsed values by field name. It skips None, and adds what is invalid to `problems`."""
    converted = {}
    for key, raw in given.items():
        declared = find(flags, key)
        if raw is None:
            continue
        if declared is None:
            close = values.suggest(spelled(key), flags, form) or f" Known are: {', '.join(flags)}."
            problems.append(f"{where}{form.format(key)} is unknown.{close}")
            continue
        try:
            converted[declared.field] = declared.convert(raw)
        except ValueError as error:
            is_secret = declared.private or declared.credential
            shown = "" if is_secret else "".join(f" {_brief(item)}" for item in declared.items(raw))
            problems.append(f"{where}{form.format(key)}{shown}: {error}")
    return converted


def _brief(value: Any) -> str:
    shown = str(value)
    return shown if shown.isprintable() and 0 < len(shown) <= 60 else repr(shown[:60])


class Settings:
    """Validates the flags of a frozen dataclass, such as `JobSpec`, and records which were set."""

    _given: tuple[str, ...]

    def __init__(self, **given: Any) -> None:
        problems: list[str] = []
        converted = convert_all(flags_of(self), given, problems, form="{}")
        Refused.raise_for(problems)
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            default = field.default_factory() if callable(field.default_factory) else field.default
            object.__setattr__(self, field.name, converted.get(field.name, default))
        object.__setattr__(self, "_given", tuple(name for name in vars(self) if name in converted))

    def given(self) -> dict[str, Any]:
        """Returns the fields that were set, even to their defaults. Only these override weaker settings."""
        return {name: getattr(self, name) for name in self._given}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**{**self.given(), **changes})

    def __repr__(self) -> str:
        shown = self.given()
        for each in flags_of(self).values():
            if each.private and each.field in shown:  # a notebook saves what it displays
                shown[each.field] = dict.fromkeys(shown[each.field], "***")
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
