"""Records a planned job or sweep and starts it, or finds that the same one is already running."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time

from .. import capture
from ..backends.base import ProgressFn
from ..bundle.writer import Progress
from ..client import lookup
from ..client.job_handle import JobHandle
from ..client.sweep_handle import SweepHandle
from ..follower.supervisor import start_follower
from ..store import attempts, credentials
from ..store.job_folder import JobFolder, Unreadable
from ..store.record import Record
from ..store.sweep_folder import SweepFolder
from . import stored_data
from .fingerprint import fingerprint_of
from .plan import Plan

# A hash of each job's secrets. It is not in the fingerprint, since even a hash must stay off the disk.
_secrets_given: dict[str, int] = {}


def _ignore(text: str) -> None:
    """Discards a progress message, since the Python API shows none."""


def submit(
    plan: Plan,
    *,
    attach: bool,
    owned: bool,
    progress: Progress | None = None,
    show: ProgressFn = _ignore,
    warn: ProgressFn = _ignore,
) -> JobHandle | SweepHandle:
    """Launches the plan. With `attach`, returns an identical job or sweep instead if one is running.

    An `owned` job is cancelled when this process ends or calls `disown`. `progress` gets the bytes that have
    been packed, and `show` a rehearsal's progress.
    """
    store = plan.store
    with store.draft(plan.launch.job_id) as draft:
        bundle_digest = plan.write_bundle(draft.paths.bundle, plan.store.blobs, progress)
        # Nothing attaches to an owned job, so its data need not be looked at.
        fingerprint = fingerprint_of(plan, bundle_digest) if attach or not owned else ""
        earlier = _running_here(plan)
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

        plan = _rehearsed(plan, draft, show)
        notes = [
            f"{run.title}, an earlier run of this, is still running. To stop it: %dtrain cancel {run.id}"
            for record, run in earlier
            if _is_earlier_run(record, run, plan)
        ]
        record = _record(plan, fingerprint, owned, notes[:3])
        handle = _launch(plan, draft, record)
        lookup.submitted_here.append(handle.id)
        _secrets_given[handle.id] = secrets
        if not owned:
            stored_data.record_listing(plan.config.spec, handle.folder.path)
        return handle


def _has_same_data(plan: Plan, run: JobHandle | SweepHandle, warn: ProgressFn) -> bool:
    changed = stored_data.has_changed(plan.config.spec, run.folder.path)
    if changed is None:
        warn("--data could not be listed from here, so a change in its store would go unnoticed.")
    return not changed


def rehearse_only(plan: Plan, progress: Progress | None = None, show: ProgressFn = _ignore) -> Plan:
    """Runs the rehearsal of a dry run, if one was asked for, and returns the plan with its findings."""
    if not plan.config.control.rehearse:
        return plan
    with plan.store.draft(plan.launch.job_id) as draft:
        plan.write_bundle(draft.paths.bundle, plan.store.blobs, progress)
        return _rehearsed(plan, draft, show)


def _rehearsed(plan: Plan, draft: JobFolder, show: ProgressFn) -> Plan:
    if not plan.config.control.rehearse:
        return plan
    from .rehearsal import rehearse

    plan_notes = rehearse(plan, draft.paths.bundle, show)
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
    # Both locks are held before anyone can see the job.
    with draft.follower_lock() as follower_lock, contextlib.ExitStack() as on_error:
        if record.owned:
            on_error.enter_context(owner)
        folder = plan.store.publish(draft)
        with contextlib.suppress(OSError):  # a reader restarts the follower, and reports any failure
            start_follower(folder, follower_lock, plan.config.variables.secrets)
        on_error.pop_all()
    return JobHandle(plan.store, folder, owner)


def _running_here(plan: Plan) -> list[tuple[Record, JobHandle | SweepHandle]]:
    """Returns the running jobs and sweeps that came from this notebook, and this cell if known."""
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


def _is_earlier_run(record: Record, run: JobHandle | SweepHandle, plan: Plan) -> bool:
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
