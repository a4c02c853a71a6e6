"""The environment variables that the notebook set."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping
from functools import cache

from ..runtime.environment import belongs_to_kernel, belongs_to_machine, looks_secret, set_by_library
from ..runtime.graph.blame import Secrets
from .findings import Findings


def known_secrets(named: Mapping[str, str]) -> Secrets:
    guessed = {
        name: value for name, value in os.environ.items() if looks_secret(name, value) and len(value) >= 8
    }
    return Secrets({**guessed, **named})


def set_by_notebook(
    written: Container[str], named: Container[str], secrets: Secrets, findings: Findings
) -> dict[str, str]:
    """`written` are the variables that cells set by name, and `named` those that travel as secrets."""
    shipped, at_start = {}, _at_start()
    for name, value in sorted(os.environ.items()):
        is_own = not (belongs_to_kernel(name) or set_by_library(name))
        changed = is_own and at_start and value != at_start.get(name)
        if name in named or not (changed or name in written):
            continue
        if looks_secret(name, value) or secrets.in_text(value):
            findings.held_back.append(f"${name} (looks secret)")
            findings.warnings.append(
                f"{name} looks secret, so it stays behind. If the job needs it, add --secret {name}."
            )
        elif belongs_to_machine(name):
            findings.held_back.append(f"${name} (describes this machine; --env sets it)")
        else:
            shipped[name] = value
    return shipped


@cache
def _at_start() -> dict[str, str]:
    """From the system, which remembers it however late we were loaded. Empty if it won't say."""
    import psutil

    try:
        return psutil.Process().environ()
    except psutil.Error:
        return {}
