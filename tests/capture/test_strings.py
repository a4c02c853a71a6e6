"""Tests the variables, modules and files that only a string names."""

import ast
import subprocess
import sys

import pytest

from jupyter_dtrain.capture.code.expressions import variables_in
from jupyter_dtrain.capture.code.names import names_read
from jupyter_dtrain.capture.effects.written_paths import may_overlap
from jupyter_dtrain.runtime.graph.rebasing import replace_paths, split_url


@pytest.mark.parametrize(
    ("package", "text", "names"),
    [
        ("statsmodels", "y ~ scale(x) + C(g, Treatment('a')):np.log(w)", "y scale x C g Treatment np w"),
        ("statsmodels", "the model took ~ 3 s", ""),
        ("patsy", "bs(x, df=knots)", "bs x df knots"),
        ("patsy", "data/train.csv", ""),
        ("numexpr", "where(a > limit, a, 0)", "where a limit"),
        ("duckdb", "SELECT count(*) FROM rides JOIN zones USING (id)", "rides zones"),
        ("numpy", "a + b", ""),
        ("timeit", "from __main__ import fit, rows", "fit rows"),
        ("hydra", "__main__.Net", "Net"),
    ],
)
def test_the_variables_in_a_string(package, text, names):
    assert set(variables_in([text], {package}, set(), {})) == set(names.split())


def test_a_later_cell_reads_the_names_in_its_formula():
    cell = ast.parse("import statsmodels.formula.api as smf\nsmf.ols(formula, table)")
    assert {"scale", "weights"} <= names_read(cell, {"formula": "y ~ scale(x) + weights"})


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("sqlite:///runs/tuning.db", "runs/tuning.db"),
        ("sqlite+aiosqlite:////srv/tuning.db?timeout=9", "/srv/tuning.db"),
        ("sqlite:///file:tuning.db?mode=ro&uri=true", "tuning.db"),
        ("file:./mlruns", "./mlruns"),
        ("file:///srv/mlruns", "/srv/mlruns"),
        ("zip://rows.csv::data.zip", "data.zip"),
        ("s3://bucket/rows.csv", "s3://bucket/rows.csv"),
    ],
)
def test_the_path_in_a_url(url, path):
    assert split_url(url)[1] == path
    assert "".join(split_url(url)) == url
    assert may_overlap(path, url, "/notebooks")


def test_urls_in_code_values_and_configuration_lead_to_the_jobs_files(notebook):
    here = notebook.folder
    names = ["code.db", "absolute.db", "in value.db", "near.db"]
    notebook.write({name: name for name in names})
    notebook.write({"settings.yaml": "near: sqlite:///near.db"})
    notebook.run("import os\nsettings = {'storage': f'sqlite:///{os.getcwd()}/in value.db?timeout=9'}")
    body = f"""
urls = ['sqlite:///code.db', 'sqlite:///{here}/absolute.db', settings['storage']]
urls += open('settings.yaml').read().split()[1::2]
answer = [open(url[10:].partition('?')[0]).read() for url in urls]
"""
    assert notebook.answer(body) == names
    notebook.write({"settings.yaml": (text := f"far: sqlite:///{here}/near.db")})
    job = notebook.pack("open('settings.yaml')")
    assert job.contents("files").keys() == {"settings.yaml", "near.db"}
    places = {path: f"/job{rest}" for path, rest in job.manifest["literals"].items()}
    assert replace_paths(text.encode(), places) == b"far: sqlite:////job/near.db"


def test_dotted_names_bring_their_modules_and_classes(notebook):
    notebook.write(
        {
            "conf/config.yaml": "loss: losses:l1\nweights: model.pt\n",
            "conf/model/small.yaml": "_target_: nets.small.Net\nact: {_target_: __main__.Act}\n",
            "nets/small.py": "from widths import WIDTH\nclass Net: size = WIDTH",
            "widths.py": "WIDTH = 1",
            "losses.py": "class l1: size = 2",
            "optimisers.py": "class Fast: size = 4",
            "model.py": "unrelated = True",
        }
    )
    notebook.run("class Act: size = 3\nsettings = {'optimiser': {'_target_': 'optimisers.Fast'}}")
    body = """
import pathlib, re
from pkgutil import resolve_name
text = ''.join(file.read_text() for file in sorted(pathlib.Path('conf').rglob('*.yaml')))
names = [*re.findall(r'(?:loss|_target_): ([\\w.:]+)', text), settings['optimiser']['_target_']]
answer = sorted(resolve_name(name).size for name in names)
"""
    job = notebook.pack(body, pull=["answer"])
    assert job.run().answer() == [1, 2, 3, 4]
    assert "model.py" not in job.contents("files")


def test_modules_that_a_script_imports_by_name_or_by_file(notebook):
    notebook.write(
        {
            "train.py": "import importlib, runpy, sys\n"
            "first = importlib.import_module(f'plugins.{sys.argv[1]}').V\n"
            "answer = first, importlib.import_module(sys.argv[2]).V, runpy.run_path('extra.py')['V']",
            "plugins/one.py": "import importlib\nV = importlib.import_module('.inner.deep', __package__).V",
            "plugins/inner/deep.py": "from a import V",
            "two.py": "V = 2",
            "extra.py": "from c import V",
            "a.py": "V = 1",
            "c.py": "V = 3",
        }
    )
    assert notebook.answer(("Script", "'train.py'"), args=["one", "two"]) == (1, 2, 3)


def test_hydras_configuration_beside_a_script(notebook):
    script = "import hydra\n@hydra.main(config_path='.', config_name='base')\ndef main(cfg): pass"
    needed = {
        "train.py": script,
        "base.yaml": "defaults:\n  - model: small\n  - extra\n",
        "model/small.yaml": "_target_: nets.Net\noptimiser: {_target_: sklearn.svm.SVC}",
        "extra.yaml": "rows: data/rows.csv",
        "data/rows.csv": "1",
        "nets.py": "class Net: pass",
    }
    notebook.write({**needed, "other.yaml": ""})
    job = notebook.pack(("Script", "'train.py'"))
    assert job.contents("files").keys() == needed.keys()
    assert "sklearn" in job.packages


@pytest.mark.parametrize(
    "lines",
    [
        "ROOT = str(Path(__file__).resolve().parents[2])\nif ROOT not in sys.path: sys.path.append(ROOT)",
        "from os.path import abspath, dirname\nsys.path += [dirname(dirname(dirname(abspath(__file__))))]",
        "def set_up():\n    here = os.path.dirname(__file__)\n"
        "    sys.path[:0] = [os.path.join(here, os.pardir, os.pardir)]\nset_up()",
        "import site\nsite.addsitedir(next(p for p in Path(__file__).parents if (p / 'kit').exists()))",
    ],
)
def test_a_script_that_puts_its_projects_root_on_the_path(notebook, lines):
    script = f"import os, sys\nfrom pathlib import Path\n{lines}\nfrom kit.sizes import answer"
    notebook.write({"repo/tools/a/train.py": script, "repo/kit/sizes.py": "from top import answer"})
    notebook.write({"repo/top.py": "answer = 7"})
    assert notebook.answer(("Script", "'repo/tools/a/train.py'")) == 7


def test_a_cell_that_puts_a_variables_folder_on_the_path(notebook):
    notebook.write({"vendor/deep/kit.py": "from other import answer", "other.py": "answer = 7"})
    notebook.run("import pathlib, sys\nVENDOR = pathlib.Path('vendor').resolve()")
    assert notebook.answer("sys.path.append(str(VENDOR / 'deep'))\nfrom kit import answer") == 7


@pytest.mark.parametrize(("start", "encoding"), [("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1")])
def test_a_scripts_seeding_is_seen_whatever_its_encoding(project, start, encoding):
    script = f"""{start}import random  # é
from jupyter_dtrain.capture import Call, Options, capture
random.seed(0)
print(capture(Call(random.random, ()), Options(), globals()).seeded)
"""
    (project / "main.py").write_text(script, encoding=encoding)
    assert "'random'" in subprocess.check_output([sys.executable, project / "main.py"], text=True)


def test_a_cell_composes_and_instantiates_with_hydra(notebook):
    notebook.write({"conf/config.yaml": "_target_: nets.Net\nact: {_target_: __main__.Act}"})
    notebook.write({"nets.py": "def Net(act): return act.size"})
    notebook.run("class Act: size = 3")
    body = """
import hydra
with hydra.initialize(config_path="conf"):
    answer = hydra.utils.instantiate(hydra.compose("config"))
"""
    assert notebook.answer(body) == 3
    notebook.run("import hydra\nhydra.initialize(config_path='conf')")
    assert notebook.answer("answer = hydra.utils.instantiate(hydra.compose('config'))") == 3
