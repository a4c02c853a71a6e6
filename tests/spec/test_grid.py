"""From `--sweep` to a grid, and the sweeps that are refused. Nothing is launched."""

import ast
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import jupyter_dtrain as dtrain
from jupyter_dtrain.capture import Cell
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.views import dispatch
from jupyter_dtrain.views.parsing import words
from jupyter_dtrain.views.session import Session
from tests.support.jobs import write
from tests.support.notebooks import write_notebook

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def dry_run(capsys):
    """Runs the earlier cells, and returns the plan of the last."""
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))

    def run(line, *cells, verb="submit"):
        for cell in cells[:-1]:
            shell.run_cell(cell, store_history=True).raise_error()
        problems = []
        typed = words.split(f"{verb} --dry-run {line}", shell.user_ns, problems)
        dispatch.run(Session(namespace=shell.user_ns), typed, problems, Cell(cells[-1]) if cells else None)
        return capsys.readouterr().out

    return run


@pytest.fixture(autouse=True)
def keep_main(monkeypatch):
    """A shell makes its namespace `__main__`."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


def trials(plan):
    return re.findall(r"(?m)^  \d+ +(\w+=.*)", plan)


def test_values_take_after_the_kernels_variable(dry_run):
    for before, typed, expected in [
        ("del_me = 0", "x=1e-3,2,adam,None,true,007", [0.001, 2, "adam", None, True, "007"]),
        ("x = 0.5", "x=1,2e0", [1.0, 2.0]),
        ("x = 5", "x=1e3,0.5,None", [1000, 0.5, None]),
        ("x = 5", "\"x=1,'auto'\"", [1, "auto"]),
        ("x = 'v1'", "x=1.10,2", ["1.10", "2"]),
        ("x = False", "x=yes,false", [True, False]),
        ("x = (1,)", "x=[8,8],[16]", [(8, 8), (16,)]),
        ("x = [1]", "x=[8,8]", [[8, 8]]),
        ("x = 1", "x=[8,16]", [8, 16]),
        ("import numpy as np", "x={np.array([0.5, 1.5])}", [0.5, 1.5]),
        ("names = ['a, b', '1']", "x={names}", ["a, b", "1"]),
        ("grid = {'x': range(2)}", "{grid}", [0, 1]),
        ("x = 1", "x={set([2, 1])}", [1, 2]),
    ]:
        for flag in ("--sweep ", "--sweep="):
            found = trials(dry_run(flag + typed, before, "print(x)"))
            assert found == [f"x={value!r}" for value in expected], typed


def test_the_last_name_varies_fastest_and_a_profile_may_hold_the_grid(dry_run):
    write("dtrain.toml", "[profiles.grid]\nsweep = {a = [1, 2], b = 'x,y'}\nmax-parallel = 3")
    plan = dry_run("--profile grid --pull a", "print(a, b)")
    assert trials(plan) == ["a=1, b='x'", "a=1, b='y'", "a=2, b='x'", "a=2, b='y'"]
    assert "3 at a time" in plan
    assert 'sweep.best("loss").result("a")' in plan
    assert "left out --sweep, --max-parallel" in dry_run("out --profile grid", "pass", verb="export")
    assert "no effect without --sweep" in dry_run("--max-parallel 2", "pass")


def test_bad_flags_are_refused(dry_run, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2-hunter2")
    for line, message in [
        ("--sweep lr", "expected NAME=V1,V2"),
        ("--sweep a.b=1,2", "name of a variable"),
        ("--sweep lr=1,,2", "a value is missing"),
        ("--sweep lr=(1,2", "brackets don't match"),
        ("--sweep lr={[]}", "no values"),
        ("--sweep lr=0.1,1e-1", "0.1 is there twice"),
        ("--sweep lr=0.1,O.2", "expected a number"),
        ("--sweep lr=1 --sweep lr=2", "given twice"),
        ("--sweep lr={[print]}", "Sweep a key"),
        ("--sweep lr={range(10**12)}", "at most 200 trials"),
        ("--sweep lr={range(20)} --sweep b={range(11)}", "20 × 11 values are too many"),
        ("--sweep lr=1,2 --max-parallel 0", "--max-parallel 0"),
        ("--sweep lr=a,hunter2-hunter2-hunter2", "holds the value of the secret MY_TOKEN"),
    ]:
        with pytest.raises(Refused, match=re.escape(message)):
            dry_run(line, "lr = 0.5", "print(lr)")
    for verb, flag in itertools.product(
        ("export out", "build"), ("--sweep a=1", "--rehearse", "--retries 1")
    ):
        with pytest.raises(Refused, match="It is for submit"):
            dry_run(flag, "pass", verb=verb)


NET = "class Net:\n    def __init__(self): self.build()\n    def build(self): self.size = lr"
LAZY = "class Net:\n    def __init__(self): pass\n    def forward(self): return lr"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["print(lrr := 1, rate)"], "the cell never reads `lr`"),
        (["def unused(): return lr", "print(1)"], "never reads"),
        (["print(0)\nlr = 3\nprint(lr)"], "sets `lr` before it reads it.*line 2"),
        (["def f(): return lr", "lr = 3\nf()"], "sets `lr` before"),
        (["for lr in (1, 2): print(lr)"], "sets `lr` before"),
        (
            ["x = 0\nopt = dict(lr=lr)", "print(opt)"],
            "`opt` was made from `lr` in cell 2, line 2.*Move that line",
        ),
        (["opt = dict(lr=lr)", "print(opt, lr)"], "`opt` was made"),
        (["opt = dict(lr=lr)", "def f(): return opt", "f(), lr"], "`opt` was made"),
        (["twice = 2 * lr", "opt = [twice]", "print(opt, lr)"], "`opt` .* cell 3, line 1, through `twice`"),
        (["def f(rate=lr): return rate", "print(f(), lr)"], "`f` .* as a default.*that definition"),
        ([NET, "net = Net()", "net = [net][0]", "print(net, lr)"], "`net` was made from `lr` in cell 3"),
        (["def make(): return [lr]", "opt = make()", "print(opt, lr)"], "`opt` was made"),
        (["def setup():\n    global opt\n    opt = [lr]", "setup()", "print(opt, lr)"], "`opt` was made"),
        (["config = {}", "if True:\n    config['lr'] = lr", "print(config, lr)"], "`config` .* line 2"),
        (["layers = []", "%time layers.append(lr)", "print(layers, lr)"], "`layers` was made"),
        (
            ["def fill(d, v): d['lr'] = v", "config = {}\nfill(config, lr)", "print(config, lr)"],
            "`config` was",
        ),
        (["config = {}\ndef fill(): config.update(lr=lr)", "fill()", "print(config, lr)"], "`config` was"),
        (["groups = [{}]\nfor each in groups: each['lr'] = lr", "print(groups, lr)"], "`groups` was"),
        (["config = {'a': {}}\npart = config['a']\npart['lr'] = lr", "print(config, lr)"], "`config` was"),
        (["class C: pass\nc = C()\nsetattr(c, 'lr', lr)", "print(c, lr)"], "`c` was"),
        (["opt = [lr]\nsteps = [opt]", "opt = [lr]\nprint(opt, steps)"], "`steps` .* through `opt`"),
    ],
)
def test_a_sweep_whose_trials_would_be_alike_is_refused(dry_run, cells, message):
    with pytest.raises(Refused, match=f"--sweep lr: .*{message}"):
        dry_run("--sweep lr=1,2", "lr = rate = 0.5", *cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["opt = [lr]", "opt = [lr]\nprint(opt)"],
        ["opt = [lr]\ndef f(): return opt", "opt = [lr]\nf()"],
        ["opt = [lr]", "opt = [1]", "print(opt, lr)"],
        ["def f(): return lr", "f()"],
        [LAZY, "net = Net()", "net.forward()"],
        [NET, "net = Net()", "net = Net()\nprint(net)"],
        ["def make():\n    return lambda: lr", "f = make()", "f()"],
        ["def f(lr=lr): return lr", "f(lr)"],
        ["def f(lr): return [lr]", "x = f(3)\ny = [lr for lr in (1, 2)]", "print(x, y, lr)"],
        ["def look(d, v): print(d, v)", "config = {}\nlook(config, lr)", "print(config, lr)"],
        ["config = {}\nprint(config, lr)", "print(config, lr)"],
        ["config = {}\ncopy = dict(config)\ncopy['lr'] = lr", "print(config, lr)"],
        ["lr *= 2\nprint(lr)"],
        ["!echo {lr}"],
        ["print(globals()['l' + 'r'])"],
    ],
)
def test_a_sweep_that_takes_effect_is_not(dry_run, cells):
    plan = dry_run("--sweep lr=1,2", "lr = 0.5", *cells)
    assert trials(plan) == ["lr=1.0", "lr=2.0"]
    assert "--sweep lr:" not in plan


def test_a_value_that_the_cell_updates_draws_only_a_warning(dry_run):
    plan = dry_run("--sweep lr=1,2", "lr = 0.5\ngroups = [{'lr': lr}]", "for each in groups: each['lr'] = lr")
    assert "`groups` was made from `lr` in cell 1, line 2. Unless" in plan


def test_a_value_that_unseen_code_may_have_changed_draws_only_a_warning(dry_run):
    plan = dry_run("--sweep lr=1,2", "import heapq\nlr, heap = 0.5, []\nheapq.heappush(heap, lr)", "heap, lr")
    assert "`heap` may have been changed by `lr` in cell 1, line 3. If so" in plan


def test_other_programs_must_be_able_to_take_the_name(dry_run):
    write("train.py", "lr = 0.1\nprint(lr)")
    write_notebook("print(1)")
    Path("in.ipynb").rename("unread.ipynb")
    write_notebook("lr = 1\nprint(lr)")
    Path("in.ipynb").rename("sets.ipynb")
    write_notebook("print(lr, twice)")
    write("in.ipynb", Path("in.ipynb").read_text().replace("as dtrain", "as dtrain; lr = 1; twice = 2 * lr"))
    for program, message in [
        ("train.py", "train.py sets `lr` itself and shows no option --lr"),
        ("unread.ipynb", "unread.ipynb never reads `lr`"),
        ("sets.ipynb", "sets.ipynb sets `lr` before it reads it"),
        ("in.ipynb", "`twice` was made from `lr` in cell 1, line 2"),
        ("in.ipynb -p lr 1", "also given as a parameter"),
    ]:
        with pytest.raises(Refused, match=message):
            dry_run(f"{program} --sweep lr=1,2")
    with pytest.raises(Refused, match="takes `literal` by position"):
        dtrain.submit(lambda literal: ast.literal_eval(literal), "1", sweep={"literal": np.arange(2)})


def test_a_lambda_must_read_its_keyword_too():
    assert trials(dtrain.submit(lambda lr: 2 * lr, sweep={"lr": [1, 2]}, dry_run=True)) == ["lr=1", "lr=2"]
    with pytest.raises(Refused, match="never reads `lr`"):
        dtrain.submit(lambda lr: 2, sweep={"lr": [1, 2]}, dry_run=True)
