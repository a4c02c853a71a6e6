"""Provides what --data and --mount need on a node: credentials for the copy alone, and a link in the job."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..protocol.environment import looks_secret
from ..protocol.launch import Source

_LENT = "DTRAIN_LENT_"  # prefixes a credential that is only for copying data


def credentials_to_lend(
    sources: Iterable[Source], env: Mapping[str, str], *, all_settings: bool = False
) -> dict[str, str]:
    """Returns the variables from `env` that a backend's agents need to read the sources' stores.

    Agents that inherit nothing need `all_settings`, such as the store's endpoint, and not only its secrets.
    """
    if not (uris := [source.origin for source in sources if source.driver]):
        return {}
    from ...storage import scheme_of

    prefixes = tuple(prefix for uri in uris for prefix in scheme_of(uri).variables)
    return {
        _LENT + name: value
        for name, value in env.items()
        if name.startswith(prefixes)
        and (looks_secret(name, value) or (all_settings and not _is_machine_specific(name, value)))
    }


def _is_machine_specific(name: str, value: str) -> bool:
    """Tells whether the variable names a profile or a path, which only this machine has."""
    return name.endswith("_PROFILE") or value.startswith(("/", "~"))


def take_lent_credentials() -> dict[str, str]:
    """Removes and returns the lent credentials, so that neither --setup nor a rank inherits them."""
    return {name[len(_LENT) :]: os.environ.pop(name) for name in list(os.environ) if name.startswith(_LENT)}


def link(place: Path, target: Path) -> None:
    """Makes `place` a link to `target`. It replaces only an empty folder or a broken link."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.is_symlink():
        if not place.exists():
            place.unlink()
    elif place.is_dir() and not any(place.iterdir()):
        place.rmdir()
    place.symlink_to(target)
