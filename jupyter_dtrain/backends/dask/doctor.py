"""Checks the way to the scheduler, and that it and its workers will take a job. It changes nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

from ...errors import DTrainError
from ...wording import counted
from ..base import Check
from .connection import Connection
from .options import DaskOptions
from .shared import version_problem


def checks(options: DaskOptions) -> Iterator[Check]:
    yield Check("SDK", f"distributed {version('distributed')}")
    if problems := list(options.problems()):
        yield Check("options", "not usable", "\n".join(problems))
    elif options.private:
        yield Check("scheduler", "none is named, so each job gets a private cluster on this machine")
    else:
        yield from _cluster(Connection(options))


def _cluster(desk: Connection) -> Iterator[Check]:
    try:
        facts = desk.call("facts", True)
    except DTrainError as error:
        yield _fault("scheduler", str(error))
        return
    yield Check("scheduler", f"{desk.address}, with Dask {facts['distributed']} on Python {facts['python']}")
    encrypted = desk.address.startswith("tls://")
    yield Check(
        "TLS", "on" if encrypted else "off: whoever reaches the scheduler can read and change its jobs"
    )
    if problem := version_problem(facts):
        yield _fault("versions", problem)
    if facts["problems"]:
        yield _fault("workers", facts["problems"][0])
    elif facts["workers"]:
        models = Counter(sorted(facts["gpus"].values()))  # or their order would be that of the workers' ports
        gpus = "".join(f", {count} × {model}" for model, count in models.items())
        yield Check("workers", f"{len(facts['workers'])} on {counted(facts['hosts'], 'host')}{gpus}")
    else:
        yield Check("workers", "none now, so a job will wait for some")


def _fault(subject: str, message: str) -> Check:
    finding, _, fix = message.partition("\n")
    return Check(subject, finding, fix or "Try again.")
