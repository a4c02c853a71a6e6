"""A job's changes in a live kernel, and Run All."""

import sys
from types import SimpleNamespace

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.client import lookup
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
    return lambda body="model += ' trained'": kernel.run(f"%%dtrain submit\n{gate.code}\n{body}", "train")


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

    pulls, handle = Pulls(SimpleNamespace(user_ns={})), lookup.find(store, submit(gate.code).id)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="goes on"):
        patch.setattr(sys, "stderr", SimpleNamespace(write=interrupt))
        pulls.pull(handle, ["model"])


@pytest.mark.parametrize("ending", ["ZeroDivisionError", "was cancelled"])
def test_after_a_bad_end_the_first_reader_fails_once(kernel, gate, train, ending):
    train("model += ' trained'; 1 / 0")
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


def test_a_name_that_a_later_cell_reuses_keeps_that_cells_value_silently(kernel, gate, train):
    kernel.run("i = 2")
    train("import json\nfor i in range(10): model += '.'")
    assert kernel.run("for i in range(3): print(json.dumps(i))").stderr == ""
    gate.open()
    dtrain.get_job().wait()
    cell = kernel.run("print(i, len(model))")
    assert (cell.stdout, cell.stderr) == ("2 13\n", "")


def test_an_object_that_the_user_has_changed_meanwhile_is_left_alone(kernel, gate, train):
    kernel.run("weights, other = [0], []\noptimizer = {'of': weights}")
    train("weights[0] = 1; optimizer['steps'] = 1; other.append(1)")
    kernel.run("globals()[''.join(reversed('sthgiew'))].append('mine')")
    gate.open()
    dtrain.get_job().wait()
    assert "`optimizer`, `weights` changed here while job" in kernel.run("pass").stderr
    assert kernel.value("(optimizer, other)") == ({"of": [0, "mine"]}, [1])
    kernel.run("%dtrain pull")
    assert kernel.value("(optimizer, optimizer['of'] is weights)") == ({"of": [1], "steps": 1}, True)


def test_a_change_that_was_not_foreseen_is_reported_to_whoever_has_read_it(kernel, gate, train):
    kernel.run("numbers = [1]")
    train("getattr(numbers, 'app' + 'end')(2)")
    assert kernel.value("numbers") == [1]
    gate.open()
    dtrain.get_job().wait()
    assert "has changed `numbers`, which a cell used meanwhile" in kernel.run("pass").stderr


def test_both_cards_say_which_of_two_jobs_counts(kernel, gate, project):
    later_gate = Gate(project)
    first = kernel.run(f"%%dtrain submit\n{gate.code}\nscore = early = 1", "one")
    second = kernel.run(f"%%dtrain submit\n{later_gate.code}\nscore = 2", "two")
    later, earlier = dtrain.list_jobs()
    note = f"both change `score`. The later, {later.id}, counts."
    kernel.read_until(
        lambda: all(note in " ".join(each.card["text/plain"].split()) for each in (first, second))
    )
    later_gate.open()
    assert kernel.value("score") == 2
    gate.open()
    assert kernel.value("(early, score)") == (1, 2)
    assert earlier.result("score") == 1


def test_the_card_says_what_came_back_and_to_which_kernel(start_kernel, gate):
    kernel = start_kernel()
    name = kernel.value("'kernel %d' % __import__('os').getpid()")
    cell = kernel.run(f"%%dtrain submit\n{gate.code}\nmodel = 1")
    assert f"Will return its changes to {name}" in cell.card["text/plain"]
    gate.open()
    kernel.read_until(lambda: f"Ready for the next cell of {name}: model" in cell.card["text/plain"])
    kernel.run("pass")
    assert f"Returned model to {name}" in cell.card["text/plain"]

    kernel.run("%%dtrain submit\nmodel = 2")
    kernel.close()
    job, restarted = dtrain.get_job().wait(), start_kernel()
    card = restarted.run("%dtrain status").card["text/plain"]
    assert ("Returned" in card, "Kept model" in card, f"dtrain pull {job.id}" in card) == (False, True, True)
    assert restarted.run("%dtrain pull").stdout == f"Pulled model from job {job.id}.\n"
    assert restarted.value("model") == 2


def test_an_earlier_jobs_value_counts_if_the_later_job_does_not_assign_it(kernel, gate):
    kernel.run(f"%%dtrain submit\n{gate.code}\nbest = 1", "one")
    kernel.run("%%dtrain submit --wait\nif False: best = 2", "two")
    gate.open()
    assert kernel.value("best") == 1


def test_a_cell_that_attaches_again_or_only_seeds_has_not_used_the_job(kernel, gate, train):
    kernel.run("import random\nrandom.seed(0)")
    for _ in range(2):
        train("model += ' trained'; random.random()")
    assert kernel.run("random.seed(0)").stderr == ""
    gate.open()
    dtrain.get_job().wait()
    cell = kernel.run("print(model, random.random() == random.Random(0).random())")
    assert (cell.stdout, cell.stderr) == ("old trained True\n", "")


def test_using_a_dataset_meanwhile_does_not_cost_its_holder_the_jobs_work(kernel, gate, train):
    kernel.run(
        "import torch, types\nrows = torch.utils.data.TensorDataset(torch.ones(1))\n"
        "learner = types.SimpleNamespace(rows=rows, steps=0)"
    )
    train("learner.steps += 1")
    assert kernel.run("rows.cache = 1").stderr == ""
    gate.open()
    assert kernel.value("(learner.steps, rows.cache)") == (1, 1)


def test_a_new_kernel_takes_the_cells_functions_and_deletions_as_its_own(start_kernel):
    kernel = start_kernel()
    kernel.run("rate, old = 2, 1")
    kernel.run("%%dtrain submit --wait\ndef scaled(): return rate\ndel old")
    restarted = start_kernel()
    restarted.run("old = 1")
    restarted.run("%dtrain pull")
    assert restarted.value("(scaled(), 'old' in globals())") == (2, False)
    restarted.run("rate = 7")
    assert restarted.value("scaled()") == 7
