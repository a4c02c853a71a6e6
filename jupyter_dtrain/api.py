"""Implements the Python API, which takes the same flags as the magics and shows nothing by itself."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

from . import context
from .client import lookup
from .client.job import Job
from .client.job_handle import JobHandle
from .client.sweep import Sweep, job_or_sweep
from .client.sweep_handle import SweepHandle, record_of
from .errors import Refused, public_api
from .store.store import JobStore

Target = Callable[..., Any] | str | os.PathLike[str]


@overload
def submit(target: Target | None = None, /, *args: Any, dry_run: Literal[True], **flags: Any) -> str: ...
@overload
def submit(target: Target | None = None, /, *args: Any, sweep: Mapping[str, Any], **flags: Any) -> Sweep: ...
@overload
def submit(target: Target | None = None, /, *args: Any, **flags: Any) -> Job: ...
@public_api
def submit(target: Target | None = None, /, *args: Any, **flags: Any) -> Job | Sweep | str:
    """Runs a function with `args`, or a script with them as its command line, on each rank of a new job.

    The keywords are the flags of `%%dtrain submit`, as in `nodes=2, env={"SEED": 1}`. It returns once the
    job is recorded, unless `wait=True`. A notebook file takes `parameters={…}`. With
    `dry_run=True` it returns the plan as text. An opctl file, as `spec`, needs no `target`. With
    `sweep={"lr": [0.1, 0.01]}` it returns a `Sweep`.
    """
    from .spec.layers import Layer
    from .submission.config import make_config
    from .submission.plan import make_plan
    from .submission.programs import program_from, program_of_spec
    from .submission.submit import rehearse_only
    from .submission.submit import submit as launch
    from .views.output.dry_run import describe

    problems = (
        ["as_ is for the magics. Assign the Job that submit returns."] if flags.pop("as_", None) else []
    )
    parameters, namespace = flags.pop("parameters", None) or {}, context.namespace()
    given = Layer(flags, form="{}")
    try:
        of_spec = program_of_spec(given, args, parameters, namespace) if target is None else None
        program, arguments = of_spec or program_from(target, args, parameters)
    except Refused as error:
        problems += error.problems
        arguments = []
    config = make_config(given, arguments, namespace, problems)
    plan = make_plan(JobStore(), program, config, context.origin(), namespace)
    if config.control.dry_run:
        return describe(rehearse_only(plan))
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=3)

    waits = config.control.waits(by_default=False)
    handle = launch(plan, attach=False, owned=waits and context.headless())
    try:
        for warning in record_of(handle).warnings[len(plan.warnings) :]:  # added by a rehearsal
            warnings.warn(warning, stacklevel=3)
        job = job_or_sweep(handle, _show_card)
        return job.wait() if waits else job
    finally:
        handle.disown()


@public_api
def get_job(ref: str = lookup.LAST) -> Job | Sweep:
    """Returns the job with this id, name or unique prefix: by default this process's or folder's latest.

    A sweep's id or name gives the `Sweep`, and so does the default if a sweep came last.
    """
    handle = lookup.find_any(JobStore(), ref.id if isinstance(ref, Job | Sweep) else str(ref))
    return job_or_sweep(handle, _show_card)


@public_api
def list_jobs() -> list[Job]:
    """Returns every job in the store, newest first."""
    store = JobStore()
    folders = store.newest_first(on_unreadable=lambda error: warnings.warn(str(error), stacklevel=5))
    return [Job(JobHandle(store, folder), _show_card) for folder in folders]


def _show_card(handle: JobHandle | SweepHandle) -> None:
    from .views.output.screens import show_card

    show_card(handle)
