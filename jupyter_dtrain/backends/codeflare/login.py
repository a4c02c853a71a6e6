"""Logs in to Kubernetes by a server and token, by a kubeconfig, or as the pod's service account."""

from __future__ import annotations

import contextlib
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kubernetes.client import Configuration
from kubernetes.config import incluster_config, kube_config

from ...errors import Refused
from .options import CodeFlareOptions

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_WORKBENCH_CA = Path("/etc/pki/tls/custom-certs/ca-bundle.crt")  # OpenShift AI puts the site's CAs here
_INSIDE = "KUBERNETES_SERVICE_HOST"  # set in every pod
_ADVICE = "Log in with `oc login`, or give --kubeconfig FILE, or --server URL with --token or --token-file."


@dataclass(frozen=True)
class Login:
    configuration: Any  # the Kubernetes client's `Configuration`
    source: str  # where the login came from, for messages
    namespace: str
    ca: str | None  # the CA file for dashboards; the API's CA is in `configuration`

    @property
    def server(self) -> str:
        return str(self.configuration.host)

    @property
    def is_from_inside(self) -> bool:
        """Tells whether this process runs in a pod of the Kubernetes cluster that it is logged in to."""
        own = (os.environ.get(_INSIDE), "kubernetes.default.svc")
        return _INSIDE in os.environ and urlsplit(self.server).hostname in own

    def headers(self) -> dict[str, str]:
        # Releases of the client differ in where they keep the token. Asking also renews an expired one.
        found = map(self.configuration.get_api_key_with_prefix, ("BearerToken", "authorization"))
        scheme, _, credential = (next(filter(None, found), None) or "").strip().partition(" ")
        return {"Authorization": f"{scheme.capitalize()} {credential}"} if credential else {}


def log_in(options: CodeFlareOptions) -> Login:
    configuration = Configuration()
    source, namespace = _login_method(options)(options, configuration)
    ca = options.ca or os.environ.get("CF_SDK_CA_CERT_PATH")
    if ca:
        _check_certificates(ca)
        configuration.ssl_ca_cert, configuration.verify_ssl = ca, True
    elif _WORKBENCH_CA.is_file():
        ca = str(_WORKBENCH_CA)
        configuration.ssl_ca_cert = configuration.ssl_ca_cert or ca
    return Login(configuration, source, options.namespace or namespace or "default", ca)


def _login_method(options: CodeFlareOptions) -> Callable[[CodeFlareOptions, Any], tuple[str, str]]:
    """Chooses how to log in. As with kubectl, the user's own `oc login` comes before the pod's account.

    Each method fills in the client's configuration, and returns the login's source and namespace.
    """
    if options.server:
        return _by_token
    if options.token_file or (options.token and options.token != os.environ.get("DTRAIN_KUBE_TOKEN")):
        raise Refused("A token needs the address that it is for.\nAdd --server URL.")
    if options.kubeconfig or options.context or _kubeconfigs(options):
        return _by_kubeconfig
    if _INSIDE in os.environ:
        return _as_the_pod
    raise Refused(f"There is no Kubernetes login on this machine.\n{_ADVICE}")


def _by_token(options: CodeFlareOptions, configuration: Any) -> tuple[str, str]:
    try:
        token = Path(options.token_file).read_text().strip() if options.token_file else options.token
    except (OSError, ValueError):
        raise Refused(f"--token-file {options.token_file} can't be read.\nCheck the path.") from None
    if not token or len(token.split()) > 1 or not token.isascii():
        raise Refused(
            f"There is no token for {options.server}.\n"
            "Give --token, or a --token-file that holds only the token, or set DTRAIN_KUBE_TOKEN."
        )
    configuration.host = options.server
    configuration.api_key.update(dict.fromkeys(("BearerToken", "authorization"), f"Bearer {token}"))
    return f"the token in {options.token_file}" if options.token_file else "the token", ""


def _by_kubeconfig(options: CodeFlareOptions, configuration: Any) -> tuple[str, str]:
    if not (files := os.pathsep.join(_kubeconfigs(options))):
        raise Refused(f"There is no kubeconfig at {options.kubeconfig or 'the usual places'}.\n{_ADVICE}")
    try:
        contexts = kube_config.KubeConfigMerger(files).config
        loader = kube_config.KubeConfigLoader(contexts, options.context, config_base_path=None)
        loader.load_and_set(configuration)
    except Exception as error:
        # A parser's error quotes the file, which holds tokens.
        why = str(error) if isinstance(error, kube_config.ConfigException) else "It is not a kubeconfig."
        raise Refused(f"{files} can't be used. {why}\nCheck --kubeconfig and --context.") from None
    context = loader.current_context
    return f"the kubeconfig's context {context['name']}", context["context"].get("namespace", "")


def _kubeconfigs(options: CodeFlareOptions) -> list[str]:
    listed = options.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    return list(filter(os.path.isfile, map(os.path.expanduser, listed.split(os.pathsep))))


def _as_the_pod(options: CodeFlareOptions, configuration: Any) -> tuple[str, str]:
    try:
        loader = incluster_config.InClusterConfigLoader(str(ACCOUNT / "token"), str(ACCOUNT / "ca.crt"))
        loader.load_and_set(configuration)
    except (kube_config.ConfigException, OSError) as error:
        raise Refused(f"This pod's service account can't be used: {error}\n{_ADVICE}") from None
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = (ACCOUNT / "namespace").read_text().strip()
    return "this pod's service account", namespace


def _check_certificates(path: str) -> None:
    try:
        ssl.create_default_context(cafile=path)
    except OSError:
        raise Refused(f"{path} holds no certificate that can be read.\nGive --ca a PEM file.") from None
