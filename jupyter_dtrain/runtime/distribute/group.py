"""Exchanges data between the ranks, in process groups that the user's code does not see."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import functools
import os
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...errors import DTrainError
from ..protocol.rank_channel import NO_NCCL_VARIABLE
from .relay import MessageRelay

_MOST_RELAYED = 1 << 19  # bytes from all ranks together; anything larger goes by Gloo or NCCL
_NO_TIMEOUT = datetime.timedelta(days=20)  # the agents find a lost rank, and a step may take any time


class OutOfStepError(DTrainError):
    """Says that the ranks no longer run the same code on the same data."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"The ranks no longer run the same steps: {evidence}. Each rank runs the whole cell, so it must "
            "not depend on what differs between processes, such as `os.urandom`, a process id, threads or a "
            "service. Seed or remove that, or submit with --procs 1."
        )


class Group:
    """Connects all ranks of the job, or those in `ranks`. Each must make the same calls in the same order."""

    def __init__(self, name: str, ranks: Sequence[int] = ()) -> None:
        rank, size = self._in_job = int(os.environ["DTRAIN_RANK"]), int(os.environ["DTRAIN_WORLD_SIZE"])
        self.rank, self.size = (ranks.index(rank), len(ranks)) if ranks else (rank, size)
        self._name = name
        self._backends: dict[str, Any] = {}
        self.transfers = 0  # by a backend; ranks compare the count, since these name no purpose
        self._room = _MOST_RELAYED // self.size

    def exchange(self, purpose: str, value: Any) -> list[Any]:
        """Returns every rank's `value`. `purpose` completes "rank 1 …", as in "loads a batch"."""
        return [pickle.loads(each) for each in self.exchange_bytes(purpose, pickle.dumps(value, 5))]

    def exchange_bytes(self, purpose: str, content: bytes | bytearray) -> list[memoryview]:
        """Returns every rank's `content`, which may be of any length."""
        short = bytes(content) if len(content) <= self._room else b""
        purposes, lengths, shorts = zip(*self._relay.exchange((purpose, len(content), short)))
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise OutOfStepError(f"rank 0 {purposes[0]} while rank {rank} {other}")
        if max(lengths) <= self._room:
            return [memoryview(bytearray(each)) for each in shorts]
        # Each rank sends its own length, since often only one has much to send.
        contents = [bytearray(content if rank == self.rank else size) for rank, size in enumerate(lengths)]
        backend = self._backend(torch.device("cpu"))
        tensors = {rank: torch.frombuffer(it, dtype=torch.uint8) for rank, it in enumerate(contents) if it}
        for sending in [backend.broadcast(tensor, rank) for rank, tensor in tensors.items()]:
            sending.wait()
        return [memoryview(each) for each in contents]

    def gather_into(self, places: Sequence[Any], own: Any, parts: Sequence[Any] | None = None) -> None:
        """Copies each rank's `own` tensor into that rank's item of `places`, unless the item is empty.

        `parts` has the tensors' bytes, if the ranks have exchanged those already.
        """
        if parts is None and own.is_cpu:
            is_small = max(each.numel() for each in places) * own.element_size() <= self._room
            purpose = f"gathers {sum(each.numel() for each in places)} numbers"
            exchanged = self.exchange_bytes(purpose, to_bytes(own) if is_small else b"")
            parts = exchanged if is_small else None
        for rank, place in enumerate(places):
            if place.numel() and parts:
                place.copy_(_from_bytes(parts[rank], own.dtype).view(place.shape))
            elif place.numel():
                memory = place if place.is_contiguous() else place.new_empty(place.shape)
                if rank == self.rank:
                    memory.view(own.shape).copy_(own)
                self._backend(own.device).broadcast(memory.view(-1).view(torch.uint8), rank).wait()
                place.copy_(memory)

    def reduce(self, own: Any, is_maximum: bool = False) -> Any:
        """Returns the sum, or else the maximum, of the ranks' tensors."""
        if own.is_cpu and own.numel():
            is_small = self.is_relayed(own)
            parts = self.exchange_bytes(f"adds up {own.numel()} numbers", to_bytes(own) if is_small else b"")
            if is_small:
                stacked = _from_bytes(b"".join(parts), own.dtype).view(self.size, *own.shape)
                return stacked.amax(0) if is_maximum else stacked.sum(0, dtype=own.dtype)
        result = own.detach().clone(memory_format=torch.contiguous_format)
        self._backend(own.device).allreduce(
            [result], dist.ReduceOp.MAX if is_maximum else dist.ReduceOp.SUM
        ).wait()
        return result

    def is_relayed(self, tensor: Any) -> bool:
        """Tells whether a tensor is small enough for the relay, which is faster for it than a backend."""
        return bool(tensor.is_cpu and tensor.numel() * tensor.element_size() <= self._room)

    def start_sum(self, tensor: Any) -> Any:
        """Starts to add up a contiguous tensor over the ranks, in place. The result has a `wait` method."""
        return self._backend(tensor.device).allreduce(
            [torch.view_as_real(tensor) if tensor.is_complex() else tensor]
        )

    @functools.cached_property
    def _relay(self) -> MessageRelay:
        return MessageRelay(self._store("relay"), self.rank, self.size)

    def _store(self, user: str) -> Any:
        return dist.PrefixStore(f"dtrain/{self._name}/{user}", _job_store(*self._in_job))

    def _backend(self, device: Any) -> Any:
        """Returns the Gloo or NCCL group for a device's tensors, and counts a transfer."""
        self.transfers += 1
        kind = "nccl" if _takes_nccl(device) else "gloo"
        if kind not in self._backends:
            store = self._store(kind)
            if kind == "nccl":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = _NO_TIMEOUT
                self._backends[kind] = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
            else:
                self._backends[kind] = dist.ProcessGroupGloo(store, self.rank, self.size, _NO_TIMEOUT)
        return self._backends[kind]


@functools.cache
def world(name: str = "steps") -> Group:
    """Returns a group of all ranks. Work that overlaps with the steps needs a group with another name."""
    return Group(name)


def to_bytes(tensor: Any) -> bytes:
    """Returns the bytes of a CPU tensor's elements."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(plain.data_ptr(), plain.numel() * plain.element_size())


def _from_bytes(content: Any, dtype: Any) -> Any:
    return torch.frombuffer(bytearray(content), dtype=dtype)


def _takes_nccl(device: Any) -> bool:
    return device.type == "cuda" and NO_NCCL_VARIABLE not in os.environ and dist.is_nccl_available()


@functools.cache
def _job_store(rank: int, size: int) -> Any:
    """Returns the key-value store, served by rank 0, through which the ranks find each other."""
    # With `multi_tenant`, the code can still form a group of its own on this port.
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Where addresses have no names, as in many containers, torch warns of that, though nothing is wrong.
    with _without_stderr() if rank == 0 else contextlib.nullcontext():
        return dist.TCPStore(address, port, size, rank == 0, _NO_TIMEOUT, False, multi_tenant=True)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
