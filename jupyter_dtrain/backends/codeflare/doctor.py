"""Checks the login, the namespace, the permissions, the queue and the named cluster. It creates nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ...errors import DTrainError
from ..base import Check, ClusterState
from . import diagnosis, preflight
from .api import Api
from .dashboard import find_dashboard
from .options import CodeFlareOptions

_NEEDED = {
    "clusters": [(verb, "rayclusters") for verb in ("get", "list", "create", "delete")],
    "jobs' own clusters": [(verb, "rayjobs") for verb in ("get", "list", "create", "delete")],
}
_OPTIONAL = {
    "reasons to wait": [("list", kind) for kind in ("pods", "events", "workloads")],
    "published dashboards": [("list", kind) for kind in ("services", "routes", "httproutes", "ingresses")],
    "other dashboards": [(verb, "services/proxy") for verb in ("get", "create", "update", "delete")],
    "secrets": [("get", "secrets"), ("create", "secrets")],
}


def checks(options: CodeFlareOptions) -> Iterator[Check]:
    subject = "login"
    try:
        api = Api(options)
        api.may("list", "rayclusters")  # tests the login, since any user may ask this
        yield Check(subject, f"{api.login.source}, at {api.login.server}")
        yield from _permissions(api)
        subject = "namespace"
        yield Check(subject, f"{api.namespace}; clusters: {len(preflight.all_clusters(api))}")
        if options.queue:
            subject = "queue"
            preflight.check_queue(api, options.queue)
            yield Check(subject, options.queue)
        if options.cluster:
            subject = "cluster"
            yield _cluster(api, options, options.cluster)
    except DTrainError as error:
        finding, _, fix = str(error).partition("\n")
        yield Check(subject, finding, fix or "Fix that, and try again.")


def _permissions(api: Api) -> Iterator[Check]:
    fix = f"Ask the administrator of {api.namespace} for the role in the manual's page on codeflare."
    for subject, wanted in (_NEEDED | _OPTIONAL).items():
        lacking = ", ".join(f"{verb} {what}" for verb, what in wanted if not api.may(verb, what))
        finding = f"you may not {lacking}" if lacking else "allowed"
        yield Check(subject, finding, fix if lacking and subject in _NEEDED else "")


def _cluster(api: Api, options: CodeFlareOptions, name: str) -> Check:
    cluster = preflight.require_cluster(api, name)
    if (state := diagnosis.state_of(cluster)) != ClusterState.READY:
        finding = f"{name} is {state}: {diagnosis.why_not_ready(api, cluster).text}"
        return Check("cluster", finding, f"dtrain cluster status {name} --backend codeflare")
    dashboard = find_dashboard(api, options, cluster)
    return Check("cluster", f"{name}, with Ray {dashboard.supported_version()} at {dashboard.url}")
