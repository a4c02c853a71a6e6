"""Finds the job that a user means: by id, name or unique prefix, or the latest."""

from __future__ import annotations

from ..errors import DTrainError
from ..spec.values import suggest
from . import surroundings
from .handle import Handle
from .store import Store

LAST = "last"
submitted_here: list[str] = []  # by this process, oldest first


class NotFound(DTrainError):
    pass


def find(store: Store, reference: str = LAST) -> Handle:
    return Handle(store, store.folder(_latest(store) if reference == LAST else _named(store, reference)))


def _latest(store: Store) -> str:
    ids = set(store.ids())
    own = [job_id for job_id in reversed(submitted_here) if job_id in ids]
    found = own or [
        each.id for each in store.newest_first() if each.record.origin.folder == surroundings.folder()
    ]
    if not found:
        raise NotFound("No job has been submitted from this folder. Name one of those in `dtrain list`.")
    return found[0]


def _named(store: Store, reference: str) -> str:
    ids = store.ids()
    if reference in ids:
        return reference
    newest = {each.record.name: each.id for each in reversed(store.newest_first())}
    if reference in newest:
        return newest[reference]
    starting = [job_id for job_id in ids if reference and job_id.startswith(reference)]
    if len(starting) > 1:
        raise DTrainError(
            f"{len(starting)} jobs start with {reference}: {', '.join(starting[:8])}. Type more of the id."
        )
    if not starting:
        close = suggest(reference, [*newest, *ids]) or " See them all with `dtrain list`."
        raise NotFound(f"No job has the id or name {reference!r}.{close}")
    return starting[0]
