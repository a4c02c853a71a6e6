"""Refuses at once what Vertex would refuse later, and warns of what it would accept but do badly."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence

from ... import storage
from ...errors import Refused
from ...spec import JobSpec, Pool
from ...spec.values import suggest
from ..base import PlanInput
from ..batch import images
from ..batch.planning import GIB, fill_each, warn_of_mixed_gpus
from . import containers, machines, tpus
from .options import SDK, VertexOptions
from .request import LONGEST_FLEX, image_of

_FLEX_GPUS = ("L4", "A100", "H100", "H200", "B200")
_SMALLEST_DISK, _LARGEST_DISK = 100, 64_000


def fill_in(spec: JobSpec, pools: Sequence[Pool], options: VertexOptions) -> tuple[Pool, ...]:
    filled, problems = fill_each(
        spec, pools, lambda pool: (tpus if tpus.is_tpu(pool) else machines).fill_in(pool), "Vertex"
    )
    Refused.raise_for([*problems, *_problems(spec, pools if problems else filled, options)])
    return tuple(filled)


def _problems(spec: JobSpec, pools: Sequence[Pool], options: VertexOptions) -> Iterator[str]:
    yield from _staging_problems(spec)
    named = {pool.image for pool in pools if pool.image and pool.role != "reduction-server"}
    yield from images.problems(spec, named, "REGION-docker.pkg.dev/PROJECT/REPO/NAME")
    yield from _scheduling_problems(spec, pools, options)
    if any(map(tpus.is_tpu, pools)) and (len(pools) > 1 or pools[0].replicas > 1):
        yield "A TPU slice is one node, however large. Leave out --nodes and --pool, and ask for more chips."
    for pool in pools:
        if pool.role == "reduction-server" and pool.accelerator:
            yield "--pool reduction-server: reducers take no accelerator. Leave it out."
        if pool.disk and not _SMALLEST_DISK <= pool.disk / GIB <= _LARGEST_DISK:
            yield f"--disk: a boot disk has from {_SMALLEST_DISK}G to {_LARGEST_DISK}G."
    if {"parameter-server", "reduction-server"} <= {pool.role for pool in pools}:
        yield "Parameter servers and Reduction Server share one place in a Vertex job. Choose one."
    if options.tensorboard and not options.service_account:
        yield "--tensorboard needs --service-account, as Vertex uploads the logs in its name."
    if (references := [name for name in spec.secret if spec.secret[name]]) and not options.service_account:
        yield (
            f"--secret {references[0]}=… needs --service-account, since Vertex's default account can't reach "
            "Secret Manager. Name one that has roles/secretmanager.secretAccessor and may use the bucket."
        )
    if options.network:
        for kind in sorted(_accelerators(pools) & {*machines.WITHOUT_PEERING}):
            yield f"--network: Vertex can't peer with {kind} machines. Leave it out, or choose another GPU."
    if options.encryption_key and f"/locations/{options.known_region()}/" not in options.encryption_key:
        yield f"--encryption-key: the key must be in the job's region, {options.known_region()}."
    if len(options.label) > 63:
        yield "--label: a job can have 63 of them."
    if options.credentials and not os.path.isfile(options.credentials):
        yield f"--credentials: there is no {options.credentials}. Check the path."


def _accelerators(pools: Sequence[Pool]) -> set[str]:
    return {pool.accelerator.type for pool in pools if pool.accelerator}


def _staging_problems(spec: JobSpec) -> Iterator[str]:
    if not spec.staging:
        yield "Vertex needs a bucket for the job. Add --staging gs://BUCKET, or put that in dtrain.toml."
    elif not spec.staging.startswith("gs://"):
        yield f"--staging {spec.staging}: Vertex's nodes mount only Cloud Storage. Give gs://BUCKET."
    elif SDK.is_installed() and (problem := storage.problem_with(spec.staging)):
        yield f"--staging: {problem}"


def _scheduling_problems(spec: JobSpec, pools: Sequence[Pool], options: VertexOptions) -> Iterator[str]:
    spot = any(pool.spot for pool in pools)
    if spot and not all(pool.spot for pool in pools if pool.role in ("primary", "worker")):
        yield "On Vertex a job is all spot or not at all. Give --spot, and not spot in one --pool."
    if spot and any(tpus.is_tpu(pool) and tpus.hosts(pool) > 1 for pool in pools):
        yield "--spot does not work for a TPU slice of several hosts. Leave it out."
    if options.max_wait and not options.flex_start:
        yield "--max-wait goes with --flex-start."
    if options.flex_start:
        if spot:
            yield "--flex-start and --spot are two ways to get machines. Choose one."
        if len({(pool.machine, pool.accelerator) for pool in pools}) > 1:
            yield "--flex-start needs the same machine in every pool."
        elif not (pools[0].accelerator and pools[0].accelerator.type.startswith(_FLEX_GPUS)):
            yield f"--flex-start needs one of these GPUs: {', '.join(_FLEX_GPUS)}."
        if (spec.timeout or 0) > LONGEST_FLEX:
            yield "--flex-start allows a --timeout of 7d at most."


def warnings(plan_input: PlanInput, options: VertexOptions) -> Iterator[str]:
    pools, framework = plan_input.pools, plan_input.launch.framework
    chosen_images = [image_of(pool, plan_input, options) for pool in pools]
    for name in dict.fromkeys(pool.machine or "" for pool in pools):
        if not (machines.is_known(name) or tpus.is_known(name)):
            close = suggest(name, machines.MACHINES)
            yield f"The machine {name} is not in our table, so Vertex will judge it.{close}"
        if name in machines.RARELY_ON_DEMAND and not (options.flex_start or any(pool.spot for pool in pools)):
            yield f"Compute Engine gives {name} only with --spot or --flex-start, so Vertex may find none."
    for image in filter(containers.is_withdrawn, dict.fromkeys(chosen_images)):
        yield (
            f"{image} is past its published end of availability, so Vertex may refuse it or fail to pull it. "
            "Without --image, the job runs on the kernel's Python and packages."
        )
    accelerators = _accelerators(pools)
    if "TPU-7X" in accelerators and (containers.python_of(chosen_images[0]) or (3, 12)) < (3, 12):
        yield f"TPU 7x needs Python 3.12 or newer, which {chosen_images[0]} lacks. --image chooses another."
    if "GB200" in accelerators:
        yield "Vertex gives GB200 only from a reservation, which no flag names, so it may refuse the job."
    trainers = [pool for pool in pools if pool.role in ("primary", "worker")]
    yield from warn_of_mixed_gpus(framework, trainers)
    for reducers in (pool for pool in pools if pool.role == "reduction-server"):
        yield from _reducer_warnings(reducers, trainers, framework)


def _reducer_warnings(reducers: Pool, trainers: Sequence[Pool], framework: str) -> Iterator[str]:
    with_gpus = [pool for pool in trainers if pool.accelerator and pool.accelerator.gpus]
    if framework not in ("torch", "tensorflow") or sum(pool.replicas for pool in with_gpus) < 2:
        yield "Reduction Server can't help here: it speeds up only NCCL all-reduce between GPU nodes."
        return
    each = machines.bandwidth(reducers)
    needed = sum(pool.replicas * (machines.bandwidth(pool) or 0) for pool in with_gpus)
    if each and each * reducers.replicas < needed:
        yield (
            f"Reduction Server has too little bandwidth: {each * reducers.replicas} Gbit/s for the GPU "
            f"nodes' {needed}. Give it replicas={math.ceil(needed / each)}."
        )
