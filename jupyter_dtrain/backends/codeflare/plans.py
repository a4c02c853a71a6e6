"""The requests for a job and for a cluster, and what is said of them. All of it is made in the kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from ...errors import Refused
from ...runtime.protocol.environment import looks_secret
from ...spec import JobSpec, Pool
from ..base import PlanInput, PlanNotes, Request
from ..ray import request as ray_request
from . import cluster_config
from .options import CodeFlareOptions, cluster_name

INSTALL = "pip install 'jupyter-dtrain[codeflare]'"

_ARRIVAL = 1800  # seconds that a job's own cluster waits for the job's upload
_MARGIN = 3600  # for packages and for saving, which the job's timeout may not count
_JOINING = 30  # a pod that is ready may not have joined Ray yet


def lacks_sdk() -> bool:
    return not (find_spec("codeflare_sdk") and find_spec("kubernetes"))


def require_sdk() -> None:
    if lacks_sdk():
        raise Refused(f"The codeflare backend needs codeflare-sdk. Install it: {INSTALL}")


def for_job(job_id: str, plan_input: PlanInput, options: CodeFlareOptions) -> Request:
    references = cluster_config.references(plan_input.spec)
    Refused.raise_for(_problems_of_job(plan_input.pools, options))
    if options.cluster:
        return ray_request.build(
            job_id, plan_input, options.start_timeout, off_head=options.spare_head, patience=_JOINING
        ) | {
            "cluster": options.cluster,
            "secrets": references,
            "_images": sorted({pool.image for pool in plan_input.pools if pool.image}),
        }
    deadline = options.start_timeout + _ARRIVAL + (plan_input.launch.timeout or 0) + _MARGIN + options.grace
    return ray_request.build(
        job_id, plan_input, options.start_timeout, inherited=references, patience=_JOINING
    ) | {
        "nodes": [] if plan_input.launch.attached else cluster_config.needs_of(plan_input.pools),
        "own_cluster": cluster_config.draw(plan_input.spec, plan_input.pools, options, envs={}),
        "lifetime": {
            "start": options.start_timeout,
            "arrival": _ARRIVAL,
            "grace": options.grace,
            "deadline": deadline,
        },
    }


def for_cluster(name: str, spec: JobSpec, pools: Sequence[Pool], options: CodeFlareOptions) -> Request:
    problems = list(cluster_config.problems(pools))
    try:
        cluster_name(name)
    except ValueError as error:
        problems.append(f"A cluster can't be named {name!r}: {error}")
    Refused.raise_for(problems)
    hidden = {key for key, value in spec.env.items() if looks_secret(key, value)} | spec.secret.keys()
    drawn = cluster_config.draw(
        spec, pools, options, {key: spec.env[key] for key in spec.env if key not in hidden}
    )
    given = {key: {"name": cluster_config.secret_of(name), "key": key} for key in sorted(hidden)}
    return {"name": name, "cluster": drawn | {"secrets": given | drawn["secrets"]}}


def plan_notes(plan_input: PlanInput, options: CodeFlareOptions) -> PlanNotes:
    if options.cluster:
        return PlanNotes(notes=ray_request.notes_on_shape(plan_input))
    grace = _in_words(options.grace)
    fate = (
        f"once the output is saved to {plan_input.spec.staging}"
        if plan_input.spec.staging
        else f"once the output is fetched, or {grace} after the job's end (--grace). "
        "What is not fetched by then is lost, unless you give --staging"
    )
    return PlanNotes(notes=(f"The job gets a cluster of its own, which goes away {fate}.",))


def _problems_of_job(pools: Sequence[Pool], options: CodeFlareOptions) -> Iterator[str]:
    if not options.cluster:
        yield from cluster_config.problems(pools)
        given = {"--dashboard": options.dashboard, "--spare-head": options.spare_head}
        yield from (f"{flag} is for a running cluster. Add --cluster NAME." for flag in given if given[flag])
        return
    asked = {"--machine": any(pool.machine for pool in pools), "--disk": any(pool.disk for pool in pools)}
    yield from (
        f"{flag} can't be honoured on the running cluster {options.cluster}. Give it to `cluster up`, "
        "or leave out --cluster."
        for flag in asked
        if asked[flag]
    )


def _in_words(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{round(seconds / size, 1):g} {unit}"
