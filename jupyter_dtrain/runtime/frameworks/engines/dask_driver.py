"""Makes `Client()` and `LocalCluster()` use the job's cluster, which Dask's configuration names."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any

_DEFAULT_PORT = 8786
_clients: list[Any] = []  # Dask holds its default client only weakly


def adopt_cluster() -> None:
    """Patches Dask, and connects a default client for collections and joblib in code that makes none."""
    import distributed

    _wrap_client(distributed.Client)
    for name in ("distributed", "distributed.deploy", "distributed.deploy.local", "dask.distributed"):
        if name in sys.modules:
            sys.modules[name].LocalCluster = JobCluster  # type: ignore[attr-defined]
    _clients.append(distributed.Client())


def reconnect() -> Any:
    """Returns a new client in place of a kernel's client, or None in a load check, which has no cluster."""
    if os.environ.get("DTRAIN_FRAMEWORK") != "dask":
        return None
    import distributed

    return distributed.Client()


class JobCluster:
    """Stands in for a `LocalCluster`, which would leave every node but the first idle."""

    dashboard_link = ""

    def __init__(self, *args: Any, **options: Any) -> None:
        _warn_ignored("LocalCluster", options)

    @property
    def scheduler_address(self) -> str:
        import dask

        return str(dask.config.get("scheduler-address"))

    def get_client(self) -> Any:
        return reconnect()

    def _do_nothing(self, *args: Any, **options: Any) -> None:
        """Ignores the call, since the job's flags decide the cluster's size and lifetime."""

    scale = adapt = wait_for_workers = close = __exit__ = _do_nothing

    def __enter__(self) -> JobCluster:
        return self


def _wrap_client(client_class: Any) -> None:
    original = client_class.__init__
    own_options = inspect.signature(original).parameters

    @functools.wraps(original)
    def __init__(self: Any, address: Any = None, *args: Any, **options: Any) -> None:
        usual = f"{os.environ.get('SCHEDULER_IP')}:{_DEFAULT_PORT}"
        if isinstance(address, JobCluster) or address == usual:
            address = None
        if address is None and not options.get("scheduler_file"):
            _warn_ignored("Client", [name for name in options if name not in own_options])
            options = {name: value for name, value in options.items() if name in own_options}
        original(self, address, *args, **options)

    client_class.__init__ = __init__
    client_class.shutdown = client_class.close  # the job's code must not end the cluster
    drop_forwarded_output(client_class)


def drop_forwarded_output(client_class: Any) -> None:
    """Stops clients from repeating each task's `distributed.print` and `warn`, which the job's log has."""
    for topic in ("print", "warn"):
        client_class._default_event_handlers.pop(topic, None)


def _warn_ignored(call: str, options: Iterable[str]) -> None:
    if names := ", ".join(options):
        print(f"{call}() uses the job's cluster, and so ignores {names}.", file=sys.stderr)
