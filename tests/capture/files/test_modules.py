import pytest

SETTINGS = """
import os, pathlib, threading

HERE = pathlib.Path(__file__).parent
RANK = os.environ.get("DTRAIN_RANK")
LOCK = threading.Lock()
CFG = {"lr": 1, "opt": {"beta": 1}}
UNTOUCHED = {"layers": [1]}
REGISTRY = {}
model = None

class Config:
    lr = 1

cfg = Config()

def rate(cfg=CFG):
    return cfg["lr"]

def register(function):
    REGISTRY[function.__name__] = function
    return function

def set_up():
    global model
    model = [1, 2]
"""


@pytest.fixture(params=[True, False], ids=["tracked", "loaded_late"])
def notebook(open_notebook, request):
    notebook = open_notebook(request.param)
    notebook.write({"settings.py": SETTINGS})
    return notebook


def test_what_a_module_owns_stays_one_object(notebook):
    notebook.run("import settings\nfrom settings import CFG, UNTOUCHED\nCFG['lr'] = 2")
    notebook.run("opt, layers = CFG['opt'], UNTOUCHED['layers']")
    body = """
before = settings.rate()
CFG["lr"], opt["beta"] = 3, 4
layers.append(5)
answer = before, settings.rate(), settings.CFG["opt"], settings.UNTOUCHED, UNTOUCHED is settings.UNTOUCHED
"""
    assert notebook.answer(body) == (2, 3, {"beta": 4}, {"layers": [1, 5]}, True)


def test_changes_made_in_any_way_travel(notebook):
    notebook.run("import settings\nsettings.cfg.lr = 9\nsettings.set_up()\nsettings.NEW = 'new'\nk = 7")
    notebook.run("@settings.register\ndef loss(): return k")
    body = "answer = settings.cfg.lr, settings.model, settings.NEW, settings.REGISTRY['loss']()"
    assert notebook.answer(body) == (9, [1, 2], "new", 7)


def test_what_a_module_works_out_for_itself_is_worked_out_on_the_node(notebook):
    notebook.run("import settings")
    job = notebook.pack("answer = settings.RANK, settings.HERE.name, settings.LOCK.locked()", pull=["answer"])
    assert job.warnings == ()
    assert job.run(rank=3).answer() == ("3", "root", False)


def test_an_instance_brings_its_module_and_no_other(notebook):
    notebook.write(
        {"unused.py": "", "pkg/__init__.py": "", "pkg/net.py": "import settings, numpy\nclass Net: pass"}
    )
    notebook.run("import unused\nfrom pkg.net import Net\nnets = [Net()]")
    job = notebook.pack("print(nets)")
    assert sorted(job.contents("files")) == ["pkg/__init__.py", "pkg/net.py", "settings.py"]
    assert "numpy" in job.packages and job.packages.isdisjoint({"pkg", "settings", "unused"})


def test_namespace_packages_and_imports_by_string(notebook):
    notebook.write({"src/models/small.py": "SIZE = 1", "src/weights.bin": "", "plugin.py": "SIZE = 2"})
    notebook.run("import importlib\nname = 'plugin'")
    body = "from src.models import small\nanswer = small.SIZE, importlib.import_module(name).SIZE"
    job = notebook.pack(body, pull=["answer"])
    assert sorted(job.contents("files")) == ["plugin.py", "src/models/small.py"]
    assert job.run().answer() == (1, 2)


def test_a_module_that_seeds_on_import_does_not_seed_again(notebook):
    notebook.write({"seeded.py": "import random\nrandom.seed(1)"})
    notebook.run("import random, seeded\nrandom.random()")
    assert notebook.answer("import seeded\nanswer = random.random()") == notebook.value("random.random()")


def test_a_reloaded_module_is_not_reported_as_edited(notebook):
    notebook.run("import importlib, settings")
    notebook.write({"settings.py": SETTINGS.replace('cfg["lr"]', "'edited'")})
    assert "settings.py was edited" in notebook.pack("settings.rate()").warnings[0]
    notebook.run("importlib.reload(settings)")
    assert notebook.pack("settings.rate()").warnings == ()


def test_code_from_before_a_reload_is_refused_unless_it_only_moved(notebook):
    notebook.run("import importlib, settings\nfrom settings import rate, set_up")
    notebook.write({"settings.py": "\n\n" + SETTINGS.replace('cfg["lr"]', "'edited'")})
    notebook.run("importlib.reload(settings)")
    assert "`rate` is an older version of rate than the one in settings.py" in notebook.refusal("rate()")
    assert notebook.answer("set_up()\nanswer = settings.model") == [1, 2]


def test_a_folder_without_an_init_file_is_not_taken_for_a_library(notebook):
    notebook.write({"src/unused.py": "def fruit(): return 'quince'"})
    notebook.run("from src.unused import fruit")
    assert not notebook.pack("import not_yet_imported").holds("quince")
