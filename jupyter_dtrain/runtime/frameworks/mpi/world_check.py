"""Runs in a rank: detects an MPI library under the wrong launcher, which silently makes each rank a world."""

from __future__ import annotations

import functools
import os
from typing import Any

from ....errors import DTrainError
from ...system.import_hooks import when_imported


def install() -> None:
    when_imported("mpi4py.MPI", _check_mpi4py)
    when_imported("horovod.common.basics", _check_horovod)


def _check_mpi4py(mpi: Any) -> None:
    if mpi.Is_initialized():
        _check("mpi4py", mpi.COMM_WORLD.Get_size())


def _check_horovod(basics: Any) -> None:
    original = basics.HorovodBasics.init

    @functools.wraps(original)
    def init(self: Any, comm: Any = None, *args: Any, **kwargs: Any) -> None:
        original(self, comm, *args, **kwargs)
        if comm is None:  # else the code has chosen some of the ranks
            _check("Horovod", self.size())

    basics.HorovodBasics.init = init


def _check(library: str, size: int) -> None:
    expected = int(os.environ["DTRAIN_WORLD_SIZE"])
    if size != expected:
        raise DTrainError(
            f"{library} sees {size} of the job's {expected} ranks, so it was not built for the MPI that "
            "started them. Name its own launcher with --env DTRAIN_MPIEXEC=PATH."
        )
