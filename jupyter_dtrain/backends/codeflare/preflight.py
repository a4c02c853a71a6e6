"""Checks names and permissions before anything is created, so that a mistake leaves nothing behind."""

from __future__ import annotations

from collections.abc import Collection

from ...errors import Refused
from ..base import Request
from .api import Api, Denied, Object, dig
from .manifests import QUEUE, container_of, groups_of
from .options import CodeFlareOptions


def check_namespace(api: Api) -> None:
    try:
        api.call("GET", f"/api/v1/namespaces/{api.namespace}")
    except Denied as denied:
        if denied.code == 404 and "not found" in str(denied):
            raise Refused(f"There is no namespace {api.namespace}.\nCheck --namespace.") from None
        if denied.code != 403:  # few users may look at a namespace itself
            raise


def all_clusters(api: Api) -> list[Object]:
    if not (found := api.all("rayclusters")):
        check_namespace(api)
    if found is None:
        raise Refused(
            f"{api.login.server} has no RayClusters of ray.io/v1.\n"
            "Ask its administrator to install the KubeRay operator."
        )
    return found


def require_cluster(api: Api, name: str) -> Object:
    if found := api.get("rayclusters", name):
        return found
    others = ", ".join(each["metadata"]["name"] for each in all_clusters(api))
    raise Refused(
        f"There is no cluster {name} in the namespace {api.namespace}.\n"
        + (f"There are: {others}. " if others else "")
        + f"To make it: dtrain cluster up {name} --backend codeflare"
    )


def check_queue(api: Api, name: str) -> None:
    """Refuses an unknown queue. The SDK would drop it, and the cluster would run outside any quota."""
    try:
        queues = api.all("localqueues")
    except Denied as denied:
        if denied.code == 403:  # Kueue will report a wrong name on the workload instead
            return
        raise
    if queues is None:
        raise Refused(f"There is no queue {name}, since Kueue is not installed.\nLeave --queue out.")
    if name not in (names := [each["metadata"]["name"] for each in queues]):
        raise Refused(
            f"There is no queue {name} in the namespace {api.namespace}.\n"
            + (f"Give --queue one of: {', '.join(names)}." if names else "It has none. Leave --queue out.")
        )


def check_new(api: Api, plural: str, config: Request, given: Collection[str] = ()) -> None:
    """Refuses a new cluster that can't work. `given` names the secrets that are not in a Secret yet."""
    all_clusters(api)
    needed = [(verb, plural) for verb in ("create", "get", "delete")] + [("get", "rayclusters")]
    needed += [("get", "secrets")] * config["token_auth"] + [("create", "secrets")] * bool(given)
    if lacking := [f"{verb} {what}" for verb, what in dict.fromkeys(needed) if not api.may(verb, what)]:
        raise Refused(
            f"Kubernetes forbids you to {' and to '.join(lacking)} in the namespace {api.namespace}.\n"
            "Ask its administrator for that, or use a running cluster with `submit --cluster`."
        )
    if config["queue"]:
        check_queue(api, config["queue"])
    references = [at for variable, at in config["secrets"].items() if variable not in given]
    if references and api.may("get", "secrets"):
        for reference in references:
            api.secret(**reference)


def check_as_asked(cluster: Object, images: list[str], options: CodeFlareOptions) -> None:
    """Refuses flags that a running cluster does not match.

    Flags that it does match are allowed, since one profile may serve both `cluster up` and `submit`.
    """
    name = cluster["metadata"]["name"]
    present = {container_of(group).get("image") for group in groups_of(cluster)}
    wrong = [f"--image {image}" for image in images if {image} != present]
    if options.queue and options.queue != (dig(cluster, "metadata.labels") or {}).get(QUEUE):
        wrong.append(f"--queue {options.queue}")
    if options.token_auth and dig(cluster, "spec.authOptions.mode") != "token":
        wrong.append("--token-auth")
    for pod in (dig(group, "template.spec") or {} for group in groups_of(cluster)):
        if not options.node_selector.items() <= pod.get("nodeSelector", {}).items():
            wrong.append("that --node-selector")
        if not {*options.image_pull_secret} <= {each["name"] for each in pod.get("imagePullSecrets", ())}:
            wrong.append("that --image-pull-secret")
    Refused.raise_for(
        f"The cluster {name} was not made with {flag}, and a job never alters a cluster.\n"
        "Leave that out, or leave out --cluster to give the job a cluster of its own."
        for flag in wrong
    )
