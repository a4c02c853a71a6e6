"""Refuses --data and --mount that name nothing, before any machine is billed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping

from ... import storage
from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec.values import suggest_name

_MOST_LISTED = 2000  # objects that are searched for a similar name


def check_data(data: Mapping[str, Source], uri_of: Callable[[str], str | None]) -> None:
    """Raises `Refused` for every source that is missing. `uri_of` is `BatchBackend.uri_of`."""
    located = ((path, source, uri_of(source.origin)) for path, source in data.items())
    problems = (_problem(path, source, storage.Location(uri)) for path, source, uri in located if uri)
    Refused.raise_for(filter(None, problems))


def _problem(path: str, source: Source, location: storage.Location) -> str | None:
    missing = f"There is nothing at {location} for {path}."
    try:
        if (location.has_files() if source.copied else location.exists()) or source.is_output:
            return None
    except storage.NoBucket as error:
        return f"{missing}\n{error}"
    except storage.StorageError:  # the job's account may have access that the user lacks, and nodes check too
        return None
    close = suggest_name(location.name, _similar_names(location))
    if source.copied:
        return f"{missing}\nCheck --data.{close}"
    new = f"If it is a new folder for output, put any file there first: dtrain upload FILE {location}/"
    return f"{missing}\nCheck --mount.{close} {new}"


def _similar_names(location: storage.Location) -> set[str]:
    """Returns the other names in the location's folder that start with the same letter."""
    folder = location.key.removesuffix(location.name)
    with contextlib.suppress(storage.StorageError), location.connected() as store:
        listed = itertools.islice(store.entries(location.bucket, folder + location.name[0]), _MOST_LISTED)
        return {entry.key.removeprefix(folder).partition("/")[0] for entry in listed} - {location.name}
    return set()
