"""Records one job for each point of a sweep's grid, from one bundle, and starts their scheduler."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from pathlib import Path

from ..client.sweep_handle import SweepHandle
from ..follower.supervisor import start_scheduler
from ..runtime.protocol.launch import Node
from ..runtime.system.files import link_or_copy
from ..runtime.system.machine import usable_cores
from ..snapshot import TRIALS_APART, Trial
from ..store import attempts
from ..store.job_folder import JobFolder
from ..store.record import Record
from ..store.store import new_id
from ..store.sweep_folder import QUEUED, SweepFolder, SweepRecord, remove_empty, set_queued_activity
from .plan import Plan

_LONGEST_STEM = 96  # leaves room for the trial's number within the longest name of a job


def launch_sweep(plan: Plan, draft: JobFolder, record: Record) -> SweepHandle:
    """Launches the trials. The sweep takes its id, name and bundle from the job in `draft`."""
    store, grid = plan.store, plan.captured.grid
    drafts = [_draft_trial(plan, draft, record, number) for number in range(len(grid.points))]
    remove_empty(store)
    sweep = SweepFolder(store, record.id)
    for folder in (sweep.path.parent, sweep.path):
        folder.mkdir(mode=0o700, exist_ok=True)
    owner, max_parallel = sweep.owner_lock(), plan.config.control.at_once
    # Both locks are held before anyone can see a trial.
    with sweep.scheduler_lock() as lock, contextlib.ExitStack() as on_error:
        if record.owned:
            on_error.enter_context(owner)
        sweep.create(
            SweepRecord(record.name, record.submitted_at, [each.id for each in drafts], max_parallel)
        )
        trials = []
        for number, trial in enumerate(drafts):
            if record.owned:
                trial.owner_lock().path.symlink_to(Path("../..", owner.path.relative_to(store.home)))
            if number >= max_parallel:
                set_queued_activity(trial, QUEUED)
            trials.append(store.publish(trial))
            on_error.callback(trials[-1].try_request_cancel)  # an error must not leave half a grid running
        on_error.pop_all()
        with contextlib.suppress(OSError):  # a reader restarts the scheduler, and reports any failure
            start_scheduler(sweep, trials[0], lock, plan.config.variables.secrets)
    return SweepHandle(sweep, owner)


def _draft_trial(plan: Plan, draft: JobFolder, record: Record, number: int) -> JobFolder:
    grid, launch = plan.captured.grid, dataclasses.replace(plan.launch, job_id=new_id(), nodes=_nodes(plan))
    plan = dataclasses.replace(plan, name=f"{plan.name[:_LONGEST_STEM]}-{number}", launch=launch)
    plan = dataclasses.replace(plan, request=plan.request_for(plan.store.folder(launch.job_id).paths, launch))
    trial = JobFolder(draft.path / launch.job_id)
    trial.path.mkdir(mode=0o700)
    shutil.copytree(
        draft.paths.bundle,
        trial.paths.bundle,
        copy_function=lambda file, link: link_or_copy(Path(file), Path(link)),
    )
    grid.write_trial(trial.paths.bundle, number)
    own = dataclasses.replace(
        record,
        id=trial.id,
        name=plan.name,
        request=plan.request,
        submitted_at=record.submitted_at + number * TRIALS_APART,
        trial=Trial(record.id, record.name, number, len(grid.points), grid.values_as_text(number)),
    )
    trial.create(own, launch)
    attempts.save_planned_requests(trial, plan.retry_requests())
    return trial


def _nodes(plan: Plan) -> tuple[Node, ...]:
    """Returns a trial's nodes. Local trials divide the cores, or their threads would compete for them."""
    together = min(plan.config.control.at_once, len(plan.captured.grid.points))
    if plan.config.spec.backend != "local":
        return plan.launch.nodes
    return tuple(
        dataclasses.replace(node, cores=max(1, (node.cores or usable_cores()) // together))
        for node in plan.launch.nodes
    )
