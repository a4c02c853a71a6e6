import pytest

DRAW = "answer = random.random(), np.random.rand()"


def draws(job, *ranks):
    return [job.run(rank=rank).answer() for rank in ranks]


def test_rank_0_continues_an_unseeded_generator_and_other_ranks_get_fresh_entropy(notebook):
    notebook.run("import random, numpy as np", DRAW)
    job = notebook.pack(DRAW, pull=["answer"])
    first, second, third = draws(job, 0, 1, 2)
    notebook.run(DRAW)
    assert first == notebook.value("answer")
    assert len({*first, *second, *third}) == 6
    assert notebook.pack(DRAW, pull=["answer"]).digest == job.digest


@pytest.mark.parametrize(
    "seeding",
    [
        "random.seed(1); np.random.seed(1)",
        "def fix(n): random.seed(n); np.random.seed(n)\nfix(1)",
        "helper.set_seed(1)",
    ],
)
def test_every_rank_continues_a_seeded_generator(notebook, seeding):
    notebook.write(
        {"helper.py": "import random, numpy\ndef set_seed(n): random.seed(n); numpy.random.seed(n)"}
    )
    notebook.run("import helper, random, numpy as np", seeding, DRAW)
    job = notebook.pack(DRAW, pull=["answer"])
    notebook.run(DRAW)
    assert draws(job, 0, 1) == [notebook.value("answer")] * 2
    assert notebook.pack(DRAW, pull=["answer"]).digest != job.digest


def test_a_library_is_not_imported_just_to_be_configured(notebook):
    notebook.run("import numpy as np\nnp.random.seed(0)\nnp.seterr(all='raise')")
    body = """
import sys
loaded = "numpy" in sys.modules
import numpy
answer = loaded, numpy.random.rand(), numpy.geterr()
"""
    assert notebook.answer(body) == (False, *notebook.value("np.random.rand(), np.geterr()"))


def test_only_variables_that_the_notebook_set_travel(notebook):
    notebook.run("import os\nos.environ.update(FOLD='3', MPLBACKEND='x', CUDA_VISIBLE_DEVICES='0')")
    notebook.run(
        "os.environ['WANDB_API_KEY'] = 'made-up-key-1234'\nos.environ['HEADER'] = 'Bearer made-up-key-1234'"
    )
    job = notebook.pack("pass")
    assert job.manifest["env"] == {"FOLD": "3"}
    assert "add --secret WANDB_API_KEY" in job.warnings[1]
    assert not job.holds("made-up-key-1234")
    assert "WANDB" not in "".join(
        notebook.pack("pass", secrets={"WANDB_API_KEY": "made-up-key-1234"}).warnings
    )


def test_set_up_calls_that_cannot_be_carried_are_named_if_the_job_uses_the_library(notebook):
    notebook.run("import socket", "socket.setdefaulttimeout(5)")
    assert notebook.pack("pass").warnings == ()
    assert "socket.setdefaulttimeout() in cell 2" in notebook.pack("socket.socket").warnings[0]


def test_logging_arguments_and_the_last_expression(notebook):
    notebook.run("import logging\nfrom IPython.display import display as show")
    notebook.run("logging.basicConfig(level=logging.INFO, format='said %(message)s')")
    job = notebook.pack("import sys\nlogging.info('hello')\nshow('shown')\nsys.argv[1:]", args=["--n", "1"])
    assert (job.run().output, job.errors) == ("'shown'\n['--n', '1']\n", "said hello\n")
    assert "IPython" not in job.packages
    assert job.run(rank=1).output == "'shown'\n"
    assert notebook.pack("1 + 1;").run().output == ""


def test_capture_changes_nothing_in_the_kernel(notebook):
    notebook.run("""
import copy, itertools, os, pickle, random, sys, warnings, numpy as np
random.seed(1); np.random.seed(1)
class Box:
    def __init__(self): self.items = {"a", "b"}
box, counter, started, array = Box(), itertools.count(), iter([1, 2]), np.arange(9)[::2]
def state():
    values = vars(box), repr(counter), list(copy.copy(started)), array, array.flags.writeable
    process = dict(os.environ), os.getcwd(), sys.path, sys.getrecursionlimit(), repr(warnings.filters)
    names = sorted(name for name in globals() if not name.startswith("_"))
    return repr((values, process, names, random.getstate(), np.random.get_state()[1:3], os.listdir()))
""")
    before = notebook.value("state()")
    notebook.pack("print(box, next(counter), next(started), array, random.random())")
    assert notebook.value("state()") == before


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_children_find_the_definitions_of_the_kernel_and_of_the_cell(notebook, method):
    notebook.run(
        "import multiprocessing, threading\nclass Result: pass\nOFFSET = 10\ndef shift(x): return x + OFFSET"
    )
    body = f"""
lock, factor = threading.Lock(), 2
def unrelated(): return lock
def work(x):
    result = Result()
    result.value = shift(x) * factor
    return result
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    answer = [(type(result) is Result, result.value) for result in pool.map(work, [1, 2])]
"""
    assert notebook.answer(body) == [(True, 22), (True, 24)]


@pytest.mark.slow
def test_data_loader_workers_and_torch_generators(notebook):
    notebook.run("""
import torch
SCALE = torch.tensor(3)
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return index**2 * SCALE
""")
    unseeded = notebook.pack("torch.rand(1)")
    notebook.run("torch.rand(1)")
    assert notebook.pack("torch.rand(1)").digest == unseeded.digest
    notebook.run("torch.manual_seed(0)")
    body = """
draw = torch.rand(1).item()
loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=1, multiprocessing_context="spawn")
answer = draw, [batch.tolist() for batch in loader]
"""
    assert notebook.pack(body, pull=["answer"]).run(rank=1).answer() == (
        notebook.value("torch.rand(1).item()"),
        [[0, 3]],
    )


@pytest.mark.parametrize(
    ("cell", "body", "said"),
    [
        ("import functools\n@functools.cache\ndef load(): return []\nload()", "load()", "without its cache"),
        ("import json\njson.api_key = 'made-up-0123456789abcdef'", "json", "so `json.api_key` stays behind"),
        ("first = 1", "globals()[input()]", "--capture"),
    ],
)
def test_what_may_differ_in_the_job_is_a_warning(notebook, cell, body, said):
    notebook.run(cell)
    (warning,) = notebook.pack(body).warnings
    assert said in warning


def test_no_warning_where_nothing_differs(notebook):
    notebook.run("import socket\nwords, numbers, pad_token = {'a', 'b'}, {1, 2}, '[PAD]'")
    notebook.run("def set_up(): socket.setdefaulttimeout(1)")
    assert notebook.pack("set_up(), sorted(words), 'a' in words, list(numbers), pad_token").warnings == ()
