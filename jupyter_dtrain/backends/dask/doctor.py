"""Checks that the scheduler can be reached, and that it and its workers will take a job, for `doctor`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ...errors import DTrainError
from ...wording import counted
from ..base import Check
from .connection import Connection
from .options import DaskOptions
from .shared import version_problem


def checks(options: DaskOptions) -> Iterator[Check]:
    if problems := list(options.problems()):
        yield Check("options", "not usable", "\n".join(problems))
    elif options.private:
        yield Check("scheduler", "none is named, so each job gets a private cluster on this machine")
    else:
        yield from _cluster(Connection(options))


def _cluster(connection: Connection) -> Iterator[Check]:
    try:
        facts = connection.call("facts", True)
    except DTrainError as error:
        yield _failed("scheduler", str(error))
        return
    yield Check(
        "scheduler", f"{connection.address}, with Dask {facts['distributed']} on Python {facts['python']}"
    )
    encrypted = connection.address.startswith("tls://")
    yield Check(
        "TLS", "on" if encrypted else "off: whoever reaches the scheduler can read and change its jobs"
    )
    if problem := version_problem(facts):
        yield _failed("versions", problem)
    if facts["problems"]:
        yield _failed("workers", facts["problems"][0])
    elif facts["workers"]:
        models = Counter(sorted(facts["gpus"].values()))  # unsorted, they would follow the workers' ports
        gpus = "".join(f", {count} × {model}" for model, count in models.items())
        yield Check("workers", f"{len(facts['workers'])} on {counted(facts['hosts'], 'host')}{gpus}")
    else:
        yield Check("workers", "none now, so a job will wait for some")


def _failed(subject: str, message: str) -> Check:
    finding, _, fix = message.partition("\n")
    return Check(subject, finding, fix or "Try again.")
