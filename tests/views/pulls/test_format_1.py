"""`format-1` is a store that commit 3b5259a wrote, without its runtime and its events."""

import shutil
from pathlib import Path

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import command


@pytest.fixture(autouse=True)
def _old_store(store):
    shutil.copytree(Path(__file__).with_name("format-1"), store.home, dirs_exist_ok=True)


def test_its_results_load():
    job = dtrain.get_job("old")
    assert (job.result("net")(), job.result("double")(2)) == (10, [4, 4, 4])
    with pytest.raises(dtrain.DTrainError, match="`lock` is a lock"):
        job.result("lock")
    assert "Kept net, weights, double" in command("status", "old").stdout


def test_its_results_are_pulled_as_instances_of_the_kernels_classes(notebook):
    notebook.run("class Net: pass", "%dtrain pull old")
    assert notebook.value("type(net) is Net, net.weights is weights, weights") == (True, True, [5])
