"""Declares the flags of the backend `codeflare`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ...spec import values
from ...spec.flags import flag
from ...storage.hosts import is_loopback
from ..host import local_file

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LONGEST_CLUSTER_NAME = 53  # KubeRay builds the names of services and pods from the cluster's name


def cluster_name(value: Any) -> str:
    name = values.text(value)
    if not re.fullmatch(f"(?=[a-z]){_LABEL}", name) or len(name) > _LONGEST_CLUSTER_NAME:
        raise ValueError(
            f"KubeRay takes a name of up to {_LONGEST_CLUSTER_NAME} lowercase letters, digits and -, "
            "with a letter first and no - last."
        )
    return name


def object_name(value: Any) -> str:
    name = values.text(value)
    if not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name) or len(name) > 253:
        raise ValueError("expected a Kubernetes name: lowercase letters, digits, - and dots.")
    return name


def is_label_value(text: str) -> bool:
    return bool(re.fullmatch(_LABEL_VALUE, text, re.ASCII))


def is_private(url: str) -> bool:
    """Tells whether a login can be sent to the URL without others reading it."""
    return urlsplit(url).scheme == "https" or is_loopback(url)


def _address(value: Any) -> str:
    url = urlsplit(text if "://" in (text := values.text(value).strip()) else f"https://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.username or url.query:
        raise ValueError("expected an address such as https://host:6443, with no login or query in it.")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"


def _server(value: Any) -> str:
    if not is_private(url := _address(value)):
        raise ValueError("expected an https:// address. Plain HTTP is only for a proxy on this machine.")
    return url


def _node_label(item: Any) -> tuple[str, str]:
    key, _, value = values.partition(item)
    key, value = str(key), str(value).lower() if isinstance(value, bool) else str(value)
    if not re.fullmatch(rf"([a-z0-9.-]+/)?{_LABEL_VALUE}", key, re.ASCII) or not is_label_value(value):
        raise ValueError("expected a node's label as KEY=VALUE, such as topology.kubernetes.io/zone=east.")
    return key, value


@dataclass(frozen=True, repr=False)
class CodeFlareOptions:
    kubeconfig: str | None = flag(
        "FILE", "The kubeconfig. Default: $KUBECONFIG, else ~/.kube/config.", parse=local_file, path=True
    )
    context: str | None = flag("NAME", "The kubeconfig's context. Default: the current one.")
    server: str | None = flag("URL", "The Kubernetes API, in place of a kubeconfig.", parse=_server)
    token: str | None = flag(
        "TOKEN",
        "The token for --server. Default: $DTRAIN_KUBE_TOKEN.",
        parse=values.matching(r"[!-~]+", "one word, as `oc whoami --show-token` prints it"),
        credential="DTRAIN_KUBE_TOKEN",
    )
    token_file: str | None = flag(
        "FILE", "A file with the token for --server, which may be renewed.", parse=local_file, path=True
    )
    ca: str | None = flag(
        "FILE", "Certificates to trust, for the API and the dashboard.", parse=local_file, path=True
    )
    namespace: str | None = flag("NAME", "The namespace. Default: the login's.", parse=object_name)
    cluster: str | None = flag(
        "NAME", "Use this running cluster. Default: the job gets its own.", parse=cluster_name
    )
    dashboard: str | None = flag(
        "URL", "The dashboard of --cluster. Default: found automatically.", parse=_address
    )
    spare_head: bool = flag("", "With --cluster: keep ranks off its head.", False)
    queue: str | None = flag("NAME", "A Kueue local queue. Default: the namespace's.", parse=object_name)
    node_selector: Mapping[str, str] = flag(
        "K=V", "A new cluster runs on nodes with this label.", parse=_node_label, kind="mapping"
    )
    image_pull_secret: tuple[str, ...] = flag(
        "NAME", "The Secret with which a new cluster pulls its image.", parse=object_name, kind="list"
    )
    token_auth: bool = flag("", "Make Ray on a new cluster require a token.", False)
    start_timeout: float = flag(
        "DURATION",
        "How long a cluster may take to start, once admitted, or to replace a lost pod. Default: 30m.",
        1800,
        parse=values.positive_duration,
    )
    grace: float = flag(
        "DURATION",
        "How long a job's own cluster keeps output that nobody has fetched. Default: 1h.",
        3600,
        parse=values.positive_duration,
    )
    poll: float = flag(
        "DURATION", "How often to check the job. Default: 1s.", 1, parse=values.positive_duration
    )
