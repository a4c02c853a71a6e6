"""Makes the backend calls that no follower makes, such as `delete` and `diagnose`, in a helper process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .. import backends
from ..backends.base import Check, Cluster, ProgressFn
from ..store import credentials
from ..store.attempts import AttemptFolder
from ..store.known_clusters import KnownEndpoint
from .helper_process import HelperProcess, serve

# In seconds. These calls only read, so ending one leaves nothing half done. Other calls have no timeout.
_TIMEOUTS = dict.fromkeys(("diagnose", "discover", "clusters"), 300.0)


def for_attempt(attempt: AttemptFolder, method: str, *arguments: Any) -> Any:
    """Calls a method whose first arguments are an attempt's paths and request."""
    record = attempt.job.record
    where = (record.backend_class, record.options)
    return call(*where, method, attempt.paths, attempt.request, *arguments, python=record.python)


def for_endpoint(
    endpoint: KnownEndpoint, method: str, *arguments: Any, progress: ProgressFn | None = None
) -> Any:
    where = (endpoint.backend_class, endpoint.options)
    return call(*where, method, *arguments, progress=progress, python=endpoint.python)


def call(
    backend_class: str,
    options: Mapping[str, Any],
    method: str,
    *arguments: Any,
    progress: ProgressFn | None = None,
    python: str = "",
) -> Any:
    """Returns the method's result, or None if it belongs to an optional protocol that the backend lacks.

    `progress` becomes the method's last argument. `python` is an interpreter that has the backend's SDK.
    """
    backend = (backend_class, options, credentials.available(backend_class, options))
    request = (backend, method, arguments, bool(progress))
    if backends.is_here(backend_class) and not backends.load(backend_class).remote:
        return _invoke(*request, progress)
    on_crash, timeout = f"The backend could not {method.replace('_', ' ')}: {{}}", _TIMEOUTS.get(method)
    with HelperProcess(__name__, python if os.path.exists(python) else "") as helper:
        return helper.call(
            *request, on_crash=on_crash, progress=progress, classes=(Check, Cluster), timeout=timeout
        )


def _invoke(backend: Any, method: str, arguments: Any, reports: bool, progress: ProgressFn | None) -> Any:
    function = getattr(backends.create(*backend), method, None)
    return function(*arguments, *[progress] * reports) if function else None


def main() -> None:
    serve(_invoke)
