"""Turns a planned job into the SDK's objects, with nothing added from the working folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def outside_git() -> Iterator[None]:
    """Hides the working folder's repository. The SDK would add its remote, branch and commit to the job."""
    before = os.environ.get("GIT_DIR")
    os.environ["GIT_DIR"] = os.devnull
    try:
        yield
    finally:
        del os.environ["GIT_DIR"]
        os.environ.update({"GIT_DIR": before} if before else {})


def command_job(job: Mapping[str, Any]) -> Any:
    from azure.ai.ml import Input, Output, PyTorchDistribution, command, entities

    def identity(type: str, **which: str) -> Any:
        return (
            entities.ManagedIdentityConfiguration(**which)
            if type == "managed"
            else entities.UserIdentityConfiguration()
        )

    makers: dict[str, Any] = {
        "environment": entities.Environment,
        "inputs": lambda **each: {name: Input(**fields) for name, fields in each.items()},
        "outputs": lambda **each: {name: Output(**fields) for name, fields in each.items()},
        "distribution": lambda type, **fields: PyTorchDistribution(**fields),
        "identity": identity,
    }
    fields = {key: makers[key](**value) if key in makers else value for key, value in job.items()}
    for group in ("resources", "queue_settings", "limits"):
        fields |= fields.pop(group, {})
    return command(**fields)  # the SDK does not send an entities.CommandJob
