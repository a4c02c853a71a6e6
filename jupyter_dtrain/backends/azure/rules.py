"""Refuses at once what Azure would refuse later, and warns of what it would accept but do badly."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from ... import storage
from ...errors import Refused
from ...spec import JobSpec, Pool
from ...spec.values import suggest
from ..base import PlanInput
from ..batch import images
from . import machines, request
from .options import AzureOptions


def fill_in(spec: JobSpec, pools: Sequence[Pool], options: AzureOptions) -> tuple[Pool, ...]:
    found, problems = [], list(_problems(spec, pools, options))
    for pool in pools:
        try:
            found.append(pool if options.cluster and not pool.machine else machines.fill_in(pool))
        except ValueError as error:
            problems.append(f"On Azure: {error}")
    if len({((pool.machine or "").lower(), pool.image, pool.spot) for pool in found}) > 1:
        problems.append(
            "On Azure all nodes of a job have one VM size, image and priority. Give those as flags, and "
            "not in a --pool."
        )
    Refused.raise_for(problems)
    return tuple(found)


def _problems(spec: JobSpec, pools: Sequence[Pool], options: AzureOptions) -> Iterator[str]:
    if spec.staging and (problem := problem_with_staging(spec.staging)):
        yield f"--staging: {problem}"
    named = [pool.image for pool in pools if pool.image]
    yield from images.problems(spec, named, "REGISTRY.azurecr.io/NAME")
    if spec.package == "sdist":
        yield "--package sdist: Azure runs a bundle or an image. Leave it out."
    if (path := options.token_file) and not os.path.isfile(path):
        yield f"--token-file: there is no {options.token_file}. Check the path."


def problem_with_staging(uri: str) -> str | None:
    if not uri.startswith("az://"):
        return "on Azure it is a blob container. Give az://CONTAINER@ACCOUNT, or leave it to the workspace."
    try:
        folder = storage.Location(request.in_full(uri)).key
    except storage.StorageError as error:
        return str(error)
    if folder and not re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", folder, re.ASCII):
        return "Azure mounts it by a URL, so keep its folders' names to letters, digits and ._-"
    return None


def notes(plan_input: PlanInput, options: AzureOptions) -> Iterator[str]:
    pool = plan_input.pools[0]
    if options.cluster and not (pool.machine or pool.accelerator or pool.procs):
        yield f"Each node of {options.cluster} runs one process. For one a GPU, add --machine or --procs."


def warnings(plan_input: PlanInput) -> Iterator[str]:
    name = plan_input.pools[0].machine
    if name and not machines.known(name):
        close = suggest(name.lower(), machines.SIZES)
        yield f"The VM size {name} is not in our table, so Azure will judge it.{close}"
