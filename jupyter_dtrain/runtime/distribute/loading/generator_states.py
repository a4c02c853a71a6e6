"""Reads, writes and forks the states of the random generators of Python, NumPy and torch."""

from __future__ import annotations

import ctypes
import hashlib
import pickle
import random
import sys
from typing import Any

import torch

from ...graph.introspection import is_kind

_KINDS = {"random.Random", "numpy.RandomState", "numpy.BitGenerator", "torch.Generator"}
_SEED_BYTES = 8  # the start of a CPU generator's state, which `initial_seed` returns


def is_generator(cls: type) -> bool:
    return is_kind(cls, _KINDS) and not issubclass(cls, random.SystemRandom)


def global_generators() -> list[Any]:
    """Returns the global generators. One that is not in use yet is None, so that each keeps its index."""
    numpy = sys.modules.get("numpy")  # its `random` is imported at first use, which may be within a share
    cuda = torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None
    return [vars(random)["_inst"], torch.default_generator, numpy and numpy.random.mtrand._rand, cuda]


def read(generator: Any) -> bytes:
    """Returns a generator's state as bytes, which are empty for None."""
    if generator is None:
        return b""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), len(state))
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.state)


def write(generator: Any, state: bytes) -> None:
    """Gives a generator the state that `read` has returned."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    elif generator is not None:
        generator.state = pickle.loads(state)


def fork(generator: Any, state: bytes, key: object) -> None:
    """Moves a generator to an independent stream, which depends only on its present `state` and on `key`."""
    seed = int.from_bytes(hashlib.blake2b(state + repr(key).encode(), digest_size=7).digest(), "big")
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
        if generator.device.type == "cpu":
            write(generator, state[:_SEED_BYTES] + read(generator)[_SEED_BYTES:])
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif generator is not None:
        bits = getattr(generator, "_bit_generator", generator)
        if bits is not generator and type(bits).__name__ == "MT19937":
            generator.seed(divmod(seed, 2**32))  # ten times as fast as the general way
        else:
            bits.state = type(bits)(seed).state
