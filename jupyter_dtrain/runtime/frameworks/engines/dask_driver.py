"""Makes `Client()` and `LocalCluster()` mean the cluster that is there, which Dask's configuration names."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any

_USUAL_PORT = 8786
_clients: list[Any] = []  # Dask holds its default client only weakly


def adopt_cluster() -> None:
    """Also connects a default client, which serves collections and joblib in code that makes none."""
    import distributed

    _wrap_client(distributed.Client)
    for name in ("distributed", "distributed.deploy", "distributed.deploy.local", "dask.distributed"):
        if name in sys.modules:
            sys.modules[name].LocalCluster = JobCluster  # type: ignore[attr-defined]
    _clients.append(distributed.Client())


def reconnect() -> Any:
    """What a `Client` of the kernel's becomes. A trial load has no cluster, and gets None."""
    if os.environ.get("DTRAIN_FRAMEWORK") != "dask":
        return None
    import distributed

    return distributed.Client()


class JobCluster:
    """Stands in for a `LocalCluster`, which would leave every node but the first idle."""

    dashboard_link = ""

    def __init__(self, *args: Any, **options: Any) -> None:
        _say_ignored("LocalCluster", options)

    @property
    def scheduler_address(self) -> str:
        import dask

        return str(dask.config.get("scheduler-address"))

    def get_client(self) -> Any:
        return reconnect()

    def _leave_as_it_is(self, *args: Any, **options: Any) -> None:
        """The job's shape decides the cluster's."""

    scale = adapt = wait_for_workers = close = __exit__ = _leave_as_it_is

    def __enter__(self) -> JobCluster:
        return self


def _wrap_client(client_class: Any) -> None:
    original = client_class.__init__
    own_options = inspect.signature(original).parameters

    @functools.wraps(original)
    def __init__(self: Any, address: Any = None, *args: Any, **options: Any) -> None:
        usual = f"{os.environ.get('SCHEDULER_IP')}:{_USUAL_PORT}"
        if isinstance(address, JobCluster) or address == usual:
            address = None
        if address is None and not options.get("scheduler_file"):
            _say_ignored("Client", [name for name in options if name not in own_options])
            options = {name: value for name, value in options.items() if name in own_options}
        original(self, address, *args, **options)

    client_class.__init__ = __init__
    client_class.shutdown = client_class.close  # the cluster is not the code's to end
    silence_echoes(client_class)


def silence_echoes(client_class: Any) -> None:
    """Each client would repeat `distributed.print` and `warn`, whoever's task it was. Ours are in the log."""
    for topic in ("print", "warn"):
        client_class._default_event_handlers.pop(topic, None)


def _say_ignored(call: str, options: Iterable[str]) -> None:
    if names := ", ".join(options):
        print(f"{call}() uses the job's cluster, and so ignores {names}.", file=sys.stderr)
