import subprocess
import sys

from tests.capture.harness import Job

SCRIPT = """
import multiprocessing, sys
from helper import BASE

class Model:
    def total(self): return BASE + self.size

def size(name): return len(open(name).read())

if __name__ == "__main__":
    model = Model()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        model.size = pool.apply(size, sys.argv[1:])
"""


def test_a_call_returns_its_value(notebook):
    notebook.run(
        "import jupyter_dtrain as dtrain\nk = 2\nasync def train(items): return items[0] * k, dtrain.rank()"
    )
    assert notebook.pack(("Call", "train, ([4],)")).run(rank=1).answer("return") == (8, 1)


def test_a_calls_arguments_are_named_in_a_refusal(notebook):
    notebook.run("import threading")
    assert "`call.args[1]` is a lock" in notebook.refusal(("Call", "print, (1, threading.Lock())"))


def test_a_call_from_a_plain_script(notebook, tmp_path):
    script = """
import dataclasses, pathlib, sys
from jupyter_dtrain.bundle import write_bundle
from jupyter_dtrain.capture import Call, Options, capture

@dataclasses.dataclass
class Config:
    name: str

def main():
    suffix = ".txt"
    def train(config):
        return (pathlib.Path(__file__).parent / (config.name + suffix)).read_text(), repr(config)
    captured = capture(Call(train, [Config("rows")]), Options(include=["rows.txt"]), globals())
    write_bundle(captured, pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]))
    assert "IPython" not in sys.modules

main()
"""
    notebook.write({"submit.py": script, "rows.txt": "rows"})
    job = Job(notebook, tmp_path, secrets={}, passed=())
    subprocess.run([sys.executable, "submit.py", job.bundle, tmp_path / "blobs"], check=True)
    assert job.run().answer("return") == ("rows", "Config(name='rows')")
    assert set(job.manifest["labels"].values()) == {"submit.py"}


def test_a_script_runs_as_main_beside_its_modules(notebook):
    notebook.write(
        {"tools/train.py": SCRIPT, "tools/helper.py": "BASE = 10", "helper.py": "BASE = 0", "rows.txt": "abc"}
    )
    notebook.run("import helper")
    job = notebook.pack(("Script", "'tools/train.py'"), args=["rows.txt"], pull=["model"])
    assert sorted(job.contents("files")) == ["rows.txt", "tools/helper.py", "tools/train.py"]
    assert notebook.pull(job.run()) == {}
    assert notebook.value("pulled['model'].total()") == 13


def test_a_module_or_package_runs_as_main(notebook):
    main = "from .base import N\nanswer = __name__, N"
    notebook.write(
        {"pkg/__init__.py": "", "pkg/base.py": "N = 1", "pkg/train.py": main, "pkg/__main__.py": main}
    )
    assert (
        notebook.answer(("Module", "'pkg.train'")) == notebook.answer(("Module", "'pkg'")) == ("__main__", 1)
    )


def test_an_installed_module_is_a_package_to_install(notebook):
    job = notebook.pack(("Module", "'calendar'"), args=["2020", "1"])
    assert job.packages == {"calendar"}
    assert "January 2020" in job.run().output


def test_bad_scripts_and_modules_are_refused(notebook):
    notebook.write({"train.py": "model = 1", "broken.py": "x = 1\ndef f(:\n", "pkg/__init__.py": ""})
    assert "Did you mean `train.py`?" in notebook.refusal(("Script", "'trian.py'"))
    assert "broken.py, line 2: SyntaxError" in notebook.refusal(("Script", "'broken.py'"))
    assert "Did you mean `model`?" in notebook.refusal(("Script", "'train.py'"), pull=["models"])
    assert "no such module" in notebook.refusal(("Module", "'pkg.train'"))
    assert "leave out -m" in notebook.refusal(("Module", "'a/b.py'"))


def test_tracebacks_have_the_lines_and_cells_that_the_user_sees(notebook):
    notebook.run("x = 1", "unrelated = 1\n\ndef fail():\n    return 1 / 0")
    job = notebook.pack("y = 2\nfail()").run(may_fail=True)
    assert job.manifest["labels"] == {"cells/fail.py": "cell 2", "cells/cell.py": "cell 3"}
    assert 'cell.py", line 3, in <module>\n    fail()' in job.errors
    assert 'fail.py", line 4, in fail\n    return 1 / 0' in job.errors


def test_capture_names_what_analysis_cannot_see(notebook):
    notebook.run("import sys\nhidden = 5\nlook = sys._getframe")
    assert notebook.answer("answer = look().f_globals['hid' + 'den']", capture=["hidden"]) == 5
    assert "Did you mean `hidden`?" in notebook.refusal("pass", capture=["hiden"])


def test_packages_and_references_see_through_aliases(notebook):
    notebook.write({"helper.py": "def later():\n    import yaml.loader as l\n    l.Loader"})
    notebook.run(
        "import xml.dom as d, helper, csv\nfrom os.path import join as j\ndef f(): return d.Node.ELEMENT_NODE"
    )
    job = notebook.pack("import not_installed.sub as s\nfrom json import loads\ns.run(f, j, loads, helper)")
    assert {"xml", "yaml", "json", "not_installed"} <= job.packages and "csv" not in job.packages
    assert {
        "xml.dom.Node",
        "os.path.join",
        "json.loads",
        "not_installed.sub.run",
        "yaml.loader.Loader",
    } <= job.references


def test_a_script_that_finds_its_code_and_data_from_its_own_place(notebook):
    script = """
import os, pathlib, sys
sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "src"))
import labkit
answer = labkit.N, (pathlib.Path(__file__).resolve().parents[1] / "data" / "rows.txt").read_text()
"""
    notebook.write({"bin/train.py": script, "src/labkit.py": "import csv\nN = 1", "data/rows.txt": "rows"})
    job = notebook.pack(("Script", "'bin/train.py'"), pull=["answer"])
    assert "csv" in job.packages and "labkit" not in job.packages
    assert job.run().answer() == (1, "rows")


def test_a_notebook_with_an_unknown_type_of_cell_is_refused(notebook):
    cell = '{"cell_type": "Code", "metadata": {}, "source": "lr = 1"}'
    notebook.write(
        {"a.ipynb": f'{{"cells": [{cell}], "metadata": {{}}, "nbformat": 4, "nbformat_minor": 4}}'}
    )
    assert "a cell has the unknown type 'Code'" in notebook.refusal(("Notebook", "'a.ipynb', {}"))
