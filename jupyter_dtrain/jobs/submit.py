"""Records a planned job and starts its follower, or finds that the same job is already running."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import sys
import time
from collections.abc import Callable

from .. import capture
from . import attempts, credentials, lookup
from .folder import Unreadable
from .handle import Handle
from .plan import Plan
from .record import Record
from .revival import start_follower

# By job. Not in the fingerprint, since even a hash must stay off the disk.
_secrets_given: dict[str, int] = {}


def submit(
    plan: Plan, *, attach: bool, owned: bool, progress: Callable[[int, int], None] | None = None
) -> Handle:
    """With `attach`, an unchanged job that is alive is returned in place of a new one.

    An `owned` job is cancelled when this process ends, or calls `Handle.disown`.
    """
    store = plan.store
    with store.draft(plan.launch.job_id) as draft, contextlib.ExitStack() as locks:
        fingerprint = _fingerprint(plan, plan.write_bundle(draft.site.bundle, store.blobs, progress))
        earlier = _earlier_runs(plan)
        secrets = hash(frozenset(plan.order.variables.secrets.items()))
        unchanged = (each for each in earlier if each.folder.record.fingerprint == fingerprint)
        same = next((each for each in unchanged if _secrets_given.get(each.id, secrets) == secrets), None)
        if attach and same:
            lookup.submitted_here.append(same.id)
            return same

        notes = [
            f"Job {each.id}, an earlier run of this, is still running. To stop it: %dtrain cancel {each.id}"
            for each in earlier
            if _same_place(each.folder.record, plan)
        ]
        draft.create(_record(plan, fingerprint, owned, notes[:3]), plan.launch)
        attempts.plan_retries(plan, draft)
        # Both are held before anyone can see the job.
        follower_lock, owner = locks.enter_context(draft.follower_lock()), draft.owner_lock()
        with contextlib.ExitStack() as on_error:
            if owned:
                on_error.enter_context(owner)
            folder = store.publish(draft)
            lookup.submitted_here.append(folder.id)
            _secrets_given[folder.id] = secrets
            with contextlib.suppress(OSError):  # the first reader tries again, and says why if it fails too
                start_follower(folder, follower_lock, plan.order.variables.secrets)
            on_error.pop_all()
        return Handle(store, folder, owner)


def _fingerprint(plan: Plan, bundle_digest: str) -> str:
    order = plan.order
    launch = dataclasses.replace(plan.launch, job_id="").to_json()
    parts = [
        bundle_digest,
        launch,
        order.backend_class,
        order.options,
        order.pools,
        order.spec.name,
        order.spec.pull,
    ]
    return hashlib.sha256(json.dumps(parts, default=repr, sort_keys=True).encode()).hexdigest()


def _earlier_runs(plan: Plan) -> list[Handle]:
    """The live jobs of this notebook, and of this cell where the front end tells cells apart."""
    found = []
    for folder in map(plan.store.folder, plan.store.ids()):
        with contextlib.suppress(Unreadable):
            if not folder.finished and folder.record.origin == plan.origin and not folder.cancel_requested_at:
                handle = Handle(plan.store, folder)
                if not handle.snapshot(figures=False).failure and not folder.record.owned:
                    found.append(handle)
    return sorted(found, key=lambda handle: -handle.folder.record.submitted_at)


def _same_place(record: Record, plan: Plan) -> bool:
    return bool(plan.origin.cell_id) or record.name == plan.name or record.id in lookup.submitted_here


def _record(plan: Plan, fingerprint: str, owned: bool, notes: list[str]) -> Record:
    order = plan.order
    return Record(
        id=plan.launch.job_id,
        name=plan.name,
        submitted_at=time.time(),
        origin=plan.origin,
        python=sys.executable,
        backend=order.spec.backend,
        backend_class=order.backend_class,
        options=order.options,
        request=plan.request,
        framework=plan.launch.framework,
        shape=plan.shape,
        fingerprint=fingerprint,
        owned=owned,
        returns=isinstance(plan.program, capture.Call),
        secret_names=tuple(order.variables.secrets),
        credential_names=tuple(credentials.at_hand(order.backend_class, order.options)),
        pull=order.spec.pull,
        notes=(*plan.notes, *notes),
        warnings=plan.warnings,
        retries=order.spec.retries,
        receipt=(plan.captured.receipt.summary(), *plan.receipt()),
    )
