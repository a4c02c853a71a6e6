"""Defines the base of `JobSpec` and `Pool`, which are frozen, validated, and know which fields were set."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

from ..errors import Refused
from .flags import convert_all, flags_of


class Settings:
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
