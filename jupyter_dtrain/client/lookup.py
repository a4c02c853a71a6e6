"""Finds the job or sweep that a user means: by id, name or unique prefix, or the latest."""

from __future__ import annotations

from .. import context
from ..errors import DTrainError
from ..spec.values import suggest
from ..store.job_folder import JobFolder
from ..store.store import JobStore
from ..store.sweep_folder import SweepFolder, all_in
from .job_handle import JobHandle
from .sweep_handle import SweepHandle, label

LAST = "last"
_TRIALS_LISTED = 8
submitted_here: list[str] = []  # the ids of this process's jobs and sweeps, oldest first


class NotFound(DTrainError):
    """Raised when no job or sweep matches a reference."""


def find(store: JobStore, reference: str = LAST) -> JobHandle:
    return one_job(find_any(store, reference))


def find_any(store: JobStore, reference: str = LAST) -> JobHandle | SweepHandle:
    found = _latest(store) if reference == LAST else _named(store, reference)
    sweep = SweepFolder(store, found)
    return SweepHandle(sweep) if sweep.exists else JobHandle(store, store.folder(found))


def one_job(found: JobHandle | SweepHandle) -> JobHandle:
    if isinstance(found, JobHandle):
        return found
    trials = found.snapshot().trials
    lines = [f"\n  {each.id}  {each.state:<9}  {label(each)}" for each in trials[:_TRIALS_LISTED]]
    more = "\n  … `dtrain list` shows them all." * (len(trials) > _TRIALS_LISTED)
    raise DTrainError(f"{found.id} is a sweep, and this takes one job. Name a trial:{''.join(lines)}{more}")


def all_named(store: JobStore, name: str) -> list[JobHandle | SweepHandle]:
    """Returns the jobs and sweeps that have this name, newest first."""
    return [find_any(store, each.id) for each in _newest_first(store) if each.record.name == name]


def _newest_first(store: JobStore) -> list[JobFolder | SweepFolder]:
    every: list[JobFolder | SweepFolder] = [*all_in(store), *store.newest_first()]
    return sorted(every, key=lambda each: -each.record.submitted_at)


def _latest(store: JobStore) -> str:
    ids = set(store.ids())
    for own in reversed(submitted_here):
        if own in ids or _is_sweep(store, own):
            return own
    for job in store.newest_first():
        if job.record.origin.folder == context.folder():
            return (SweepFolder.of(job) or job).id
    raise NotFound("No job has been submitted from this folder. Name one of those in `dtrain list`.")


def _is_sweep(store: JobStore, reference: str) -> bool:
    sweep = SweepFolder(store, reference)
    return sweep.exists and any(sweep.trials())


def _named(store: JobStore, reference: str) -> str:
    ids = store.ids()
    if reference in ids or _is_sweep(store, reference):
        return reference
    every = _newest_first(store)
    ids += [each.id for each in every if isinstance(each, SweepFolder)]
    newest = {each.record.name: each.id for each in reversed(every)}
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
