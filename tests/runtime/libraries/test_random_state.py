"""A library's ranks and attempts split alike, and still draw their own batches where the code draws them."""

import random
import sys
import types

import pytest

from jupyter_dtrain.runtime.distribute import generators
from jupyter_dtrain.runtime.libraries.worlds import random_state
from jupyter_dtrain.runtime.protocol.launch import NODES_VARIABLE


@pytest.fixture
def draws(monkeypatch):
    """Returns a function that starts a rank, and gives a draw before its first `backward` and one after."""
    data = types.SimpleNamespace(IterableDataset=range)
    torch = types.SimpleNamespace(manual_seed=int, utils=types.SimpleNamespace(data=data))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.delitem(sys.modules, "numpy.random", raising=False)
    monkeypatch.setattr(generators, "when_imported", lambda *_: None)

    def run(rank, *, ranks=2, retries=0, port=1, dataset=None):
        class Fabric:
            setup_dataloaders = backward = lambda self, value: None

        variables = {"JOB_ID": "a", "RANK": rank, "WORLD_SIZE": ranks, "JOB_RETRIES": retries}
        for name, value in variables.items():
            monkeypatch.setenv(f"DTRAIN_{name}", str(value))
        monkeypatch.setenv("MASTER_PORT", str(port))
        monkeypatch.setenv(NODES_VARIABLE, f"{ranks}:0")
        random.seed()
        random_state.start_alike()
        random_state.watch(Fabric, "setup_dataloaders")
        before = random.random()
        if dataset is not None:
            Fabric().setup_dataloaders(types.SimpleNamespace(dataset=dataset))
        Fabric().backward(0)
        return before, random.random()

    return run


@pytest.mark.parametrize(("dataset", "stay_alike"), [(None, False), (range(2), False), ([0, 1], True)])
def test_ranks_stay_alike_only_if_a_loader_is_shared_out(draws, dataset, stay_alike):
    first, second = draws(0, dataset=dataset), draws(1, dataset=dataset)
    assert first[0] == second[0] and (first[1] == second[1]) == stay_alike


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_retry_repeats_a_random_split(draws, ranks):
    assert draws(0, ranks=ranks, retries=1, port=1) == draws(0, ranks=ranks, retries=1, port=2)
    assert draws(0, ranks=ranks, port=1) != draws(0, ranks=ranks, port=2)
