"""Keeps options such as --token out of the store. This process remembers them, and passes them on by pipe."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .. import backends
from ..spec.flags import flags_of

_given: dict[tuple[str, str], str] = {}  # credentials, by variable name and the server they were given for


def set_aside(backend_class: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Remembers the credentials among the options, and returns the other options."""
    variables, audience = _variables(backend_class), _audience(backend_class, options)
    _given.update({(variables[key], audience): options[key] for key in variables.keys() & options.keys()})
    return {key: value for key, value in options.items() if key not in variables}


def available(backend_class: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Returns the backend's credentials by variable: those given for this server, else the environment's."""
    if not backends.is_here(backend_class):
        return {}
    audience = _audience(backend_class, options)
    return {
        name: value
        for name in _variables(backend_class).values()
        if (value := _given.get((name, audience)) or os.environ.get(name))
    }


def _variables(backend_class: str) -> dict[str, str]:
    flags = flags_of(backends.load(backend_class).Options).values()
    return {each.field: each.credential for each in flags if each.credential}


def _audience(backend_class: str, options: Mapping[str, Any]) -> str:
    return repr([backend_class, *map(options.get, backends.load(backend_class).audience)])
