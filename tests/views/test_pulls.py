"""Pulled variables, and Run All."""

import sys
from types import SimpleNamespace

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.jobs import lookup
from jupyter_dtrain.views.pulls import Pulls
from tests.support.jobs import Gate, submit, write
from tests.support.notebooks import write_notebook

pytestmark = pytest.mark.slow


@pytest.fixture
def gate(project):
    return Gate(project)


@pytest.fixture
def train(kernel, gate):
    kernel.run("model = 'old'\ndef score(): return model")
    return lambda body="model += ' trained'": kernel.run(
        f"%%dtrain submit --pull model\n{gate.code}\n{body}", "train"
    )


def waiting(kernel, code, cell_id=None):
    cell = kernel.start(code, cell_id)
    kernel.read_until(lambda: "Waiting for `model`" in cell.stderr or cell.done)
    assert not cell.done, cell
    return cell


@pytest.mark.parametrize(
    "reader",
    [
        "print(model)",
        "print(score())",
        "print(vars()['model'])",
        "import __main__; print(__main__.model)",
        "%%time\nprint(model)",
        "%time print(score())",
        "!echo {model}",
        "%%dtrain submit --wait --pull seen\nseen = score()",
    ],
)
def test_a_cell_that_reads_a_pending_name_waits_for_it(kernel, gate, train, reader):
    train()
    cell = waiting(kernel, reader)
    gate.open()
    kernel.read_until(lambda: cell.done)
    assert not cell.error
    assert "old trained" in (kernel.value("seen") if "seen" in reader else cell.stdout)


def interrupted(kernel, code, cell_id=None):
    cell = waiting(kernel, code, cell_id)
    kernel.interrupt()
    kernel.read_until(lambda: cell.done)
    return cell.error


def test_scripts_notebooks_and_flags_read_a_pending_name_too(kernel, train):
    write("score.py", "print(model)")
    write_notebook("print(model)")
    train()
    for reader in (
        "%run -i score.py",
        "%run in.ipynb",
        "%dtrain submit --procs 2 score",
        "%%dtrain submit --capture model\npass",
        "import asyncio\nawait asyncio.sleep(0)\nmodel",
    ):
        assert "goes on" in interrupted(kernel, reader)


def test_the_submitting_cell_waits_once_it_no_longer_submits(kernel, train):
    train()
    assert "goes on" in interrupted(kernel, "print(model)", "train")


def test_a_notebook_under_run_gets_its_own_pulls(kernel):
    write_notebook("n = 1", *["%%dtrain submit --pull n\nn += 1"] * 2, "print(n)")
    assert kernel.run("%run in.ipynb").stdout.splitlines()[-1] == "3"


def test_other_cells_do_not_wait(kernel, train):
    train()
    for cell in ("x = 1", "def later(): return model", "print('model')", "%dtrain status", "%dtrain logs"):
        assert "Waiting" not in kernel.run(cell).stderr
    assert "Waiting" not in train("model += ' edited'").stderr


def test_names_are_bound_between_cells_and_never_during_one(kernel, gate, train):
    train()
    cell = kernel.start("print('in'); dtrain.get_job().wait(); print(globals()['mo' + 'del'[:]])")
    kernel.read_until(lambda: cell.stdout)
    gate.open()
    kernel.read_until(lambda: cell.done)
    assert cell.stdout == "in\nold\n"
    assert kernel.value("model") == "old trained"


def test_an_interrupt_ends_the_wait_and_not_the_job(kernel, gate, train):
    train()
    assert "goes on" in interrupted(kernel, "ran = model")
    gate.open()
    assert kernel.value("(model, 'ran' in dir())") == ("old trained", False)


def test_an_interrupt_is_understood_as_soon_as_it_is_offered(store, gate, monkeypatch):
    def interrupt(text):
        raise KeyboardInterrupt

    pulls = Pulls(SimpleNamespace(user_ns={}))
    pulls.expect(lookup.find(store, submit(gate.code).id), ["model"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="goes on"):
        patch.setattr(sys, "stderr", SimpleNamespace(write=interrupt))
        pulls.settle("model")


@pytest.mark.parametrize("ending", ["ZeroDivisionError", "was cancelled"])
def test_after_a_bad_end_the_first_reader_fails_once(kernel, gate, train, ending):
    train("1 / 0")
    if ending == "was cancelled":
        kernel.run("%dtrain cancel")
    gate.open()
    kernel.run("unrelated = 1")
    assert ending in kernel.error_of("score()")
    assert kernel.value("score()") == "old"


@pytest.mark.parametrize("rebinding", ["model = 'mine'", "model = 'old'", "globals().update(model='mine')"])
def test_a_rebound_name_is_left_alone(kernel, gate, train, rebinding):
    train()
    kernel.run(rebinding)
    mine = kernel.value("model")
    gate.open()
    dtrain.get_job().wait()
    assert ".result('model')" in kernel.run("pass").stderr
    assert kernel.value("model") == mine
    kernel.run("%dtrain pull model")
    assert kernel.value("model") == "old trained"


def test_a_pull_survives_a_reload_of_the_extension(kernel, gate, train):
    train()
    kernel.run("%reload_ext jupyter_dtrain")
    gate.open()
    assert kernel.value("model") == "old trained"


def test_the_later_run_of_a_cell_wins(kernel, gate, train):
    train("model = 'first'")
    train("import time; time.sleep(0.5); model = 'second'")
    gate.open()
    assert kernel.value("model") == "second"


def test_a_value_that_cannot_come_back_costs_nothing_else(kernel):
    error = kernel.error_of(
        "%%dtrain submit --wait --pull lock,model --as job\n"
        "import threading\nlock, model = threading.Lock(), 'trained'\nopen('weights', 'w').close()"
    )
    assert "lock" in error
    assert kernel.value("(model, job.state, job.artifacts())") == ("trained", "succeeded", ["weights"])
    assert "lock" in kernel.error_of("job.result('lock')")


def test_wrappers_come_back_as_their_module(kernel):
    kernel.run("import torch\nclass Net(torch.nn.Linear): pass\nmodel, other = Net(2, 1), Net(2, 1)")
    kernel.run(
        "%%dtrain submit --procs 2 --pull model other\n"
        "torch.distributed.init_process_group('gloo')\n"
        "torch.nn.init.constant_(model.bias, 7)\n"
        "model, other = torch.nn.parallel.DistributedDataParallel(model), torch.compile(other)"
    )
    assert kernel.value("(type(model) is Net, type(other) is Net, model.bias.item())") == (True, True, 7)
