"""Records a planned job or sweep and starts it, or finds that the same one is already running."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable

from .. import capture
from ..bundle.writer import Progress
from ..client import lookup
from ..client.job_handle import JobHandle
from ..client.sweep_handle import SweepHandle, title
from ..follower.supervisor import start_follower
from ..store import attempts, credentials
from ..store.job_folder import JobFolder, Unreadable
from ..store.record import Record
from ..store.sweep_folder import SweepFolder
from . import identity, stored_data
from .plan import Plan

Say = Callable[[str], object]

# By job. Not in the fingerprint, since even a hash must stay off the disk.
_secrets_given: dict[str, int] = {}


def _unheard(text: str) -> None:
    """The Python API shows nothing by itself."""


def submit(
    plan: Plan,
    *,
    attach: bool,
    owned: bool,
    progress: Progress | None = None,
    say: Say = _unheard,
    warn: Say = _unheard,
) -> JobHandle | SweepHandle:
    """With `attach`, an unchanged job or sweep that is alive is returned in place of a new one.

    An `owned` one is cancelled when this process ends, or calls `disown`. `say` tells of a rehearsal.
    """
    store = plan.store
    with store.draft(plan.launch.job_id) as draft:
        bundle_digest = _write_bundle(plan, draft, progress)
        # Nothing attaches to an owned job, so its data need not be looked at.
        fingerprint = identity.fingerprint(plan, bundle_digest) if attach or not owned else ""
        earlier = _earlier_runs(plan)
        secrets = hash(frozenset(plan.config.variables.secrets.items()))
        for record, run in earlier:
            if (
                attach
                and record.fingerprint == fingerprint
                and _secrets_given.get(run.id, secrets) == secrets
                and _has_same_data(plan, run, warn)
            ):
                lookup.submitted_here.append(run.id)
                return run

        plan = _rehearsed(plan, draft, say)
        notes = [
            f"{title(run)}, an earlier run of this, is still running. To stop it: %dtrain cancel {run.id}"
            for record, run in earlier
            if _same_place(record, run, plan)
        ]
        record = _record(plan, fingerprint, owned, notes[:3])
        handle = _launch(plan, draft, record)
        lookup.submitted_here.append(handle.id)
        _secrets_given[handle.id] = secrets
        if not owned:
            stored_data.record_listing(plan.config.spec, handle.folder.path)
        return handle


def _has_same_data(plan: Plan, run: JobHandle | SweepHandle, warn: Say) -> bool:
    changed = stored_data.has_changed(plan.config.spec, run.folder.path)
    if changed is None:
        warn("--data could not be listed from here, so a change in its store would go unnoticed.")
    return not changed


def rehearse_only(plan: Plan, progress: Progress | None = None, say: Say = _unheard) -> Plan:
    """For a dry run: the plan, with what a rehearsal has found if one was asked for."""
    if not plan.config.control.rehearse:
        return plan
    with plan.store.draft(plan.launch.job_id) as draft:
        _write_bundle(plan, draft, progress)
        return _rehearsed(plan, draft, say)


def _write_bundle(plan: Plan, draft: JobFolder, progress: Progress | None) -> str:
    """A sweep's is its first trial's."""
    digest = plan.write_bundle(draft.paths.bundle, plan.store.blobs, progress)
    if plan.config.control.sweep:
        plan.captured.grid.vary(draft.paths.bundle, 0)
    return digest


def _rehearsed(plan: Plan, draft: JobFolder, say: Say) -> Plan:
    if not plan.config.control.rehearse:
        return plan
    from .rehearsal import rehearse

    plan_notes = rehearse(plan, draft.paths.bundle, say)
    return dataclasses.replace(
        plan, notes=(*plan.notes, *plan_notes.notes), warnings=(*plan.warnings, *plan_notes.warnings)
    )


def _launch(plan: Plan, draft: JobFolder, record: Record) -> JobHandle | SweepHandle:
    if plan.config.control.sweep:
        from .sweep import launch_sweep

        return launch_sweep(plan, draft, record)
    draft.create(record, plan.launch)
    attempts.save_planned_requests(draft, plan.retry_requests())
    owner = draft.owner_lock()
    # Both are held before anyone can see the job.
    with draft.follower_lock() as follower_lock, contextlib.ExitStack() as on_error:
        if record.owned:
            on_error.enter_context(owner)
        folder = plan.store.publish(draft)
        with contextlib.suppress(OSError):  # the first reader tries again, and says why if it fails too
            start_follower(folder, follower_lock, plan.config.variables.secrets)
        on_error.pop_all()
    return JobHandle(plan.store, folder, owner)


def _earlier_runs(plan: Plan) -> list[tuple[Record, JobHandle | SweepHandle]]:
    """The live jobs and sweeps of this notebook, and of this cell where the front end tells cells apart."""
    found: dict[str, tuple[Record, JobHandle | SweepHandle]] = {}
    for folder in map(plan.store.folder, plan.store.ids()):
        with contextlib.suppress(Unreadable):
            if folder.finished or folder.record.origin != plan.origin or folder.cancel_requested_at:
                continue
            record = folder.record
            if record.owned or (record.trial and record.trial.sweep in found):
                continue
            handle = JobHandle(plan.store, folder)
            if not handle.snapshot(figures=False).failure:
                run = SweepHandle(sweep) if (sweep := SweepFolder.of(folder)) else handle
                found[run.id] = record, run
    return sorted(found.values(), key=lambda pair: -pair[0].submitted_at)


def _same_place(record: Record, run: JobHandle | SweepHandle, plan: Plan) -> bool:
    name = record.trial.name if record.trial else record.name
    return bool(plan.origin.cell_id) or name == plan.name or run.id in lookup.submitted_here


def _record(plan: Plan, fingerprint: str, owned: bool, notes: list[str]) -> Record:
    config = plan.config
    return Record(
        id=plan.launch.job_id,
        name=plan.name,
        submitted_at=time.time(),
        origin=plan.origin,
        python=sys.executable,
        backend=config.spec.backend,
        backend_class=config.backend_class,
        options=config.options,
        request=plan.request,
        framework=plan.launch.framework,
        shape=plan.shape,
        fingerprint=fingerprint,
        owned=owned,
        returns=isinstance(plan.program, capture.Call),
        secret_names=tuple(config.variables.secrets),
        credential_names=tuple(credentials.available(config.backend_class, config.options)),
        pull=config.spec.pulled,
        round_trip=plan.round_trip,
        notes=(*plan.notes, *notes),
        warnings=plan.warnings,
        retries=config.spec.retries,
        receipt=(plan.captured.receipt.summary(), *plan.receipt()),
    )
