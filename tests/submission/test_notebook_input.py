import shlex
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import jupyter_dtrain as dtrain
from tests.support.jobs import command, failure_of, write

pytestmark = pytest.mark.usefixtures("project")


def notebook(*cells):
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(new_notebook(cells=cells), "train.ipynb")
    return "train.ipynb"


def tagged(tag, source):
    return new_code_cell(source, metadata={"tags": [tag]})


def executed(job):
    copy = nbformat.read(job.download("got") / "train.ipynb", as_version=4)
    nbformat.validate(copy)
    return copy.cells


def test_it_runs_on_every_rank_and_the_copy_of_rank_0_is_kept():
    write("helper.py", "FACTOR = 10")
    write("words.txt", "from a file\n")
    stale = new_code_cell(
        "import helper, jupyter_dtrain as dtrain", outputs=[new_output("stream", text="old")]
    )
    notebook(
        new_markdown_cell("# Title"),
        tagged("parameters", "lr = 1"),
        stale,
        "%%time\nscaled = lr * helper.FACTOR",
        "print(f'rank {dtrain.rank()}')\n!cat words.txt\nscaled",
        "from IPython.display import HTML\ndisplay(HTML('<b>bold</b>'))",
        "import asyncio; await asyncio.sleep(0)",
    )
    printed = command("submit", "train.ipynb", "-p", "lr", "0.5", "--procs", "2", "--pull", "scaled").stdout
    assert "[rank 1] rank 1" in printed
    assert "[rank 1] from a file" in printed
    job = dtrain.get_job()
    assert (job.name, job.result("scaled"), job.artifacts()) == ("train", 5, ["train.ipynb"])
    cells = executed(job)
    assert (cells[2].source, cells[3].outputs) == ("# Parameters\nlr = 0.5\n", [])
    assert cells[5].outputs[0].text.split() == ["rank", "0", "from", "a", "file"]
    assert (cells[5].execution_count, cells[5].outputs[1].data["text/plain"]) == (5, "5.0")
    assert cells[6].outputs[0].data["text/html"] == "<b>bold</b>"


@pytest.mark.slow
@pytest.mark.parametrize("start", ["plain", "parameters", "injected-parameters"])
def test_parameters_mean_what_they_do_to_papermill(start):
    notebook("a = 'first'", tagged(start, "a = b = 'default'"), "print(repr([a, c, d, e, f, g]))")
    given = shlex.split("-p a 3 -p c 1e-3 -p d True -p e None -p f true -r g 007")
    papermill = [
        sys.executable,
        "-m",
        "papermill",
        "train.ipynb",
        "out.ipynb",
        "-k",
        "python3",
        "-l",
        "python",
    ]
    subprocess.run([*papermill, *given], check=True, capture_output=True)
    expected = nbformat.read("out.ipynb", as_version=4).cells[-1].outputs[0].text
    assert command("submit", "train.ipynb", *given).stdout == f"[rank 0] {expected}"


def test_a_parameter_that_the_notebook_lacks_is_pointed_out():
    with pytest.warns(UserWarning, match="has no rl. It has: lr"):
        dtrain.submit(notebook(tagged("parameters", "lr = 1")), parameters={"rl": [1, "a'b"]}).wait()


def test_a_failure_names_the_cell_and_is_in_the_copy():
    job = dtrain.submit(
        notebook(tagged("raises-exception", "1 / 0"), "def f():\n    raise KeyError(7)", "\nf()", "1")
    )
    error = failure_of(job)
    assert error.startswith("rank 0 failed in cell 2, line 2: KeyError: 7")
    assert "IPython" not in error
    assert [[output.ename for output in cell.outputs] for cell in executed(job)] == [
        ["ZeroDivisionError"],
        [],
        ["KeyError"],
        [],
    ]


def test_its_own_dtrain_cells_simply_run(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    cells = (
        "%load_ext jupyter_dtrain",
        "%%dtrain submit \\\n --procs 9\nimport os; os.environ['HUB_TOKEN']",
        "%dtrain list",
    )
    with pytest.warns(UserWarning, match="Cell 2 of train.ipynb runs on this job's ranks"):
        job = dtrain.submit(notebook(*cells), secret="HUB_TOKEN", wait=True)
    assert executed(job)[1].outputs[0].data["text/plain"] == "'***'"


@pytest.mark.slow
def test_figures_reach_the_copy_and_the_card(store):
    job = dtrain.submit(
        notebook("import matplotlib.pyplot as plt", "plt.plot([1, 2]);", "%matplotlib inline\nplt.plot();")
    )
    assert [["image/png" in each.data for each in cell.outputs] for cell in executed(job.wait())] == [
        [],
        [True],
        [True],
    ]
    assert len(store.folder(job.id).snapshot().figures) == 2


@pytest.mark.parametrize(
    "text", ["", "{}", "[1]", '{"nbformat": 4, "cells": 3}', '{"nbformat": 4, "cells": [{}]}']
)
def test_a_file_that_is_no_notebook_is_refused(text):
    with pytest.raises(dtrain.DTrainError, match="can't be read as a notebook"):
        dtrain.submit(write("train.ipynb", text))


def test_a_syntax_error_is_refused_before_launch():
    with pytest.raises(dtrain.DTrainError, match="Cell 2, line 2: SyntaxError"):
        dtrain.submit(notebook("x = 1", "y = 2\nif y"))
