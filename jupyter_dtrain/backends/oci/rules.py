"""Refuses at once what OCI would refuse later, and warns of what it would accept but do badly."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ...errors import Refused
from ...spec import JobSpec, Pool
from ..base import PlanInput
from ..batch import images
from ..batch.planning import GIB, fill_each, warn_of_mixed_gpus
from . import machines
from .options import URI, OciOptions
from .request import LONGEST_MINUTES

REPOSITORY = "REGION.ocir.io/NAMESPACE/NAME"
_OCIR = re.compile(r"([\w-]+\.ocir\.io|ocir\.[\w.-]+)/")
_SMALLEST_DISK, _LARGEST_DISK = 50, 10_240
_MOST_TAGS, _LONGEST_TAG = 8, 256  # the backend adds two tags of its own


def fill_in(spec: JobSpec, pools: Sequence[Pool], options: OciOptions) -> tuple[Pool, ...]:
    filled, problems = fill_each(spec, pools, machines.fill_in, "OCI")
    Refused.raise_for([*problems, *_problems(spec, pools, options)])
    return tuple(filled)


def _problems(spec: JobSpec, pools: Sequence[Pool], options: OciOptions) -> Iterator[str]:
    if not options.known_project():
        yield "OCI needs a Data Science project. Add --project OCID, or put that in dtrain.toml."
    if not spec.staging:
        yield "OCI needs a bucket for the job. Add --staging oci://BUCKET@NAMESPACE, here or in dtrain.toml."
    elif not URI.fullmatch(spec.staging):
        yield (
            f"--staging {spec.staging}: OCI's nodes mount only Object Storage. Give oci://BUCKET@NAMESPACE. "
            "`oci os ns get` prints the namespace."
        )
    elif len(spec.staging) > _LONGEST_TAG:
        yield f"--staging: it becomes a tag, which can have {_LONGEST_TAG} characters. Give a shorter one."
    if options.log and not options.log_group:
        yield "--log needs --log-group, the OCID of the group that it is in."
    if len(options.tag) > _MOST_TAGS:
        yield f"--tag: a job can have {_MOST_TAGS} of them."
    if (spec.timeout or 0) > LONGEST_MINUTES * 60:
        yield "--timeout: OCI runs a job for 30d at most."
    if any(pool.disk and not _SMALLEST_DISK <= pool.disk / GIB <= _LARGEST_DISK for pool in pools):
        yield f"--disk: block storage has from {_SMALLEST_DISK}G to 10T."
    yield from _environment_problems(spec, pools, options)


def _environment_problems(spec: JobSpec, pools: Sequence[Pool], options: OciOptions) -> Iterator[str]:
    named = sorted({pool.image for pool in pools if pool.image})
    baked = images.package_of(spec) == "image"
    yield from images.problems(spec, named, REPOSITORY)
    if spec.package == "sdist":
        yield "--package sdist: OCI has no use for one. Leave --package out."
    if options.conda and (named or baked):
        yield "A job runs in a conda environment or in an image. Leave out --conda, or the image."
    elif named and not baked and not all(pool.image for pool in pools):
        yield "Only some pools have an image. Give the others one with --image."
    for image in filter(None, [spec.image_repo] if baked else named):
        if not (options.endpoint or _OCIR.match(image)):
            instead = "" if baked else f" To build on it, add --package image --image-repo {REPOSITORY}."
            yield f"OCI pulls only from its own registry, and {image} is not like {REPOSITORY}.{instead}"


def warnings(plan_input: PlanInput) -> Iterator[str]:
    for name in dict.fromkeys(pool.machine or "" for pool in plan_input.pools):
        if name not in machines.SHAPES:
            yield f"The shape {name} is not in our table, so OCI will judge it.{machines.nearest(name)}"
    yield from warn_of_mixed_gpus(plan_input.launch.framework, plan_input.pools)
