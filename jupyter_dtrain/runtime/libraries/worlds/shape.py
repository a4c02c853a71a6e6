"""Describes a job's nodes, ranks and GPUs, which a training library's arguments must agree with."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from ....errors import DTrainError
from ...protocol.launch import JOB_VARIABLE, NODES_VARIABLE
from ...protocol.rank_channel import NO_NCCL_VARIABLE


class JobShape(NamedTuple):
    """Holds the number of ranks and GPUs on each of a job's nodes."""

    procs: tuple[int, ...]  # by node
    gpus: tuple[int, ...]  # how many each node asked for
    has_gpus: bool | None  # whether the ranks will find GPUs, or None if only the nodes can tell
    shares_gpus: bool = False  # some ranks share a GPU or have MIG slices

    @property
    def world_size(self) -> int:
        return sum(self.procs)

    def __str__(self) -> str:
        nodes, procs = len(self.procs), self.procs[0]
        if len(set(self.procs)) > 1:
            size = f"{' + '.join(map(str, self.procs))} procs on {nodes} nodes"
        else:
            size = f"{nodes} node{'s' * (nodes > 1)} × {procs} proc{'s' * (procs > 1)}"
        return size + (", with GPUs" if any(self.gpus) else ", with no GPUs" * (self.has_gpus is False))


def is_one_of_several_ranks() -> bool:
    """Tells whether the job started this process as one of several torch ranks, on CPUs or GPUs."""
    job = os.environ.get(JOB_VARIABLE)
    has_own_launcher = os.environ.get("TORCHELASTIC_RUN_ID", job) != job  # such as `!torchrun`
    is_ours = NODES_VARIABLE in os.environ and not has_own_launcher and "PJRT_DEVICE" not in os.environ
    return is_ours and int(os.environ["DTRAIN_WORLD_SIZE"]) > 1


def shape_of_this_job() -> JobShape:
    """Returns the job's shape, for a process that `is_one_of_several_ranks` and has imported torch."""
    procs, gpus = zip(*(map(int, node.split(":")) for node in os.environ[NODES_VARIABLE].split()))
    count, shares_gpus = gpu_count(), NO_NCCL_VARIABLE in os.environ
    is_enough = count >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not any(gpus):  # GPUs that the job did not ask for are used only if each rank can have its own
        return JobShape(procs, gpus, has_gpus=is_enough and not shares_gpus)
    if count and not (is_enough or shares_gpus):
        raise DTrainError(
            "A training library needs to see all of the node's GPUs, and this rank sees fewer. Add "
            "--distribute=false, and leave CUDA_VISIBLE_DEVICES as the job sets it."
        )
    return JobShape(procs, gpus, count > 0, shares_gpus)


def gpu_count() -> int:
    """Returns how many devices this process sees that can join a group, which Apple's GPUs can't."""
    torch = sys.modules["torch"]
    kinds = (getattr(torch, name, None) for name in ("cuda", "xpu", "npu", "hpu", "mlu", "musa"))
    return next(filter(None, (int(kind.device_count()) for kind in kinds if kind)), 0)


def is_rehearsal() -> bool:
    """Tells whether this is a scaled-down copy of a job, whose arguments were written for the real one."""
    return "DTRAIN_REHEARSAL" in os.environ
