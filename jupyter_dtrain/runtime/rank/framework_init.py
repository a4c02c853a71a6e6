"""Initialises the job's framework inside a rank, before any of the kernel's values is loaded."""

from __future__ import annotations

import functools
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from ...errors import DTrainError
from ..frameworks import process_groups
from ..protocol.launch import ENGINES, JAX_DEVICES_VARIABLE
from ..protocol.rank_channel import NO_NCCL_VARIABLE
from ..system.gpus import VISIBLE_VARIABLE, is_slice, named_in
from ..system.import_hooks import when_imported


def initialise(bundle: Path) -> None:
    framework = os.environ["DTRAIN_FRAMEWORK"]
    if framework not in ENGINES:
        _take_one_slice()
        process_groups.prepare()
    if framework == "jax":
        _initialise_jax()
    elif framework == "mpi":
        when_imported("mpi4py.MPI", _check_mpi4py)
        when_imported("horovod.common.basics", _check_horovod)
    elif framework in ENGINES and os.environ["DTRAIN_ATTACHED"] == "1":
        import_module(f"..cluster.{framework}.attached.driver", __package__).initialise(bundle)
    elif framework in ENGINES:
        import_module(f"..frameworks.engines.{framework}_driver", __package__).adopt_cluster()


def _take_one_slice() -> None:
    """Limits this rank to its own MIG slice, if any. CUDA would give every rank the first slice."""
    names = named_in(os.environ) or []
    if any(map(is_slice, names)):
        os.environ[VISIBLE_VARIABLE] = names[int(os.environ["DTRAIN_LOCAL_RANK"]) % len(names)]
        os.environ.update({JAX_DEVICES_VARIABLE: "0", NO_NCCL_VARIABLE: "1"})


def _initialise_jax() -> None:
    import jax

    def already_done(*args: Any, **kwargs: Any) -> None:
        """Does nothing, since the job has already initialised jax.distributed."""

    if "jax_enable_preemption_service" in jax.config.values:  # the service would swallow SIGTERM
        jax.config.update("jax_enable_preemption_service", False)
    shares_node = int(os.environ["LOCAL_WORLD_SIZE"]) > 1
    jax.distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"],
        int(os.environ["DTRAIN_WORLD_SIZE"]),
        int(os.environ["DTRAIN_RANK"]),
        local_device_ids=list(map(int, os.environ[JAX_DEVICES_VARIABLE].split(","))) if shares_node else None,
        cluster_detection_method="deactivate",  # detection may ask a cloud's metadata server
    )
    jax.distributed.initialize = already_done


def _check_mpi4py(mpi: Any) -> None:
    if mpi.Is_initialized():
        _check_mpi_world("mpi4py", mpi.COMM_WORLD.Get_size())


def _check_horovod(basics: Any) -> None:
    original = basics.HorovodBasics.init

    @functools.wraps(original)
    def init(self: Any, comm: Any = None, *args: Any, **kwargs: Any) -> None:
        original(self, comm, *args, **kwargs)
        if comm is None:  # an explicit `comm` may hold only some of the ranks
            _check_mpi_world("Horovod", self.size())

    basics.HorovodBasics.init = init


def _check_mpi_world(library: str, size: int) -> None:
    """Raises if an MPI library is under the wrong launcher, which silently makes each rank its own world."""
    expected = int(os.environ["DTRAIN_WORLD_SIZE"])
    if size != expected:
        raise DTrainError(
            f"{library} sees {size} of the job's {expected} ranks, so it was not built for the MPI that "
            "started them. Name its own launcher with --env DTRAIN_MPIEXEC=PATH."
        )
