"""Makes `ray.init` join the job's cluster, and ignore arguments that describe a new one."""

from __future__ import annotations

import functools
import sys
from typing import Any

from ...system.import_hooks import when_imported

_FOR_A_NEW_CLUSTER = {
    *("num_cpus", "num_gpus", "resources", "labels", "object_store_memory", "local_mode"),
    *("include_dashboard", "dashboard_host", "dashboard_port", "object_spilling_directory"),
    *("_memory", "_temp_dir", "_plasma_directory", "_system_config", "_node_name", "_node_ip_address"),
    "_enable_object_reconstruction",
}


def adopt_cluster() -> None:
    """Patches `ray.init`, which Ray itself calls if the code does not. RAY_ADDRESS names the cluster."""
    when_imported("ray", _wrap_init)


def _wrap_init(ray: Any) -> None:
    original = ray.init

    @functools.wraps(original)
    def init(address: str | None = None, **options: Any) -> Any:
        if address in (None, "auto", "local"):
            address = None
            unused = {name: options.pop(name) for name in sorted(_FOR_A_NEW_CLUSTER & options.keys())}
            if names := ", ".join(name for name, value in unused.items() if value is not None):
                print(f"ray.init() joins the job's cluster, and so ignores {names}.", file=sys.stderr)
        return original(address, **options)

    ray.init = init
