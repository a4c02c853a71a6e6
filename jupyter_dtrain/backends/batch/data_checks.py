"""Refuses --data and --mount that name nothing, before any machine is billed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping

from ... import storage
from ...errors import Refused
from ...runtime.protocol.launch import Source
from ...spec.values import suggest_name

_MOST_LISTED = 2000  # objects, in the search for a name that may have been meant


def check_data(data: Mapping[str, Source], uri_of: Callable[[str], str | None]) -> None:
    """`uri_of` gives the place in a store that an origin stands for, if any."""
    places = ((path, source, uri_of(source.origin)) for path, source in data.items())
    problems = (_problem(path, source, storage.Location(uri)) for path, source, uri in places if uri)
    Refused.raise_for(filter(None, problems))


def _problem(path: str, source: Source, place: storage.Location) -> str | None:
    missing = f"There is nothing at {place} for {path}."
    try:
        if (place.has_files() if source.copied else place.exists()) or source.is_output:
            return None
    except storage.NoBucket as error:
        return f"{missing}\n{error}"
    except storage.StorageError:  # the job's account may be allowed what we are not, and its nodes check too
        return None
    close = suggest_name(place.name, _neighbours(place))
    if source.copied:
        return f"{missing}\nCheck --data.{close}"
    new = f"If it is a new folder for output, put any file there first: dtrain upload FILE {place}/"
    return f"{missing}\nCheck --mount.{close} {new}"


def _neighbours(place: storage.Location) -> set[str]:
    """Returns the other names in its folder that start with the same letter."""
    folder = place.key.removesuffix(place.name)
    with contextlib.suppress(storage.StorageError), place.connected() as store:
        listed = itertools.islice(store.entries(place.bucket, folder + place.name[0]), _MOST_LISTED)
        return {entry.key.removeprefix(folder).partition("/")[0] for entry in listed} - {place.name}
    return set()
