import pytest

SECRET = "made-up-secret-4417"


def test_all_problems_come_at_once_each_with_its_path_and_reason(notebook):
    notebook.run(
        "import socket, sqlite3, threading",
        "class Holder: pass\ntrainer = Holder()\ntrainer.logger = Holder()",
        "trainer.logger.lock = threading.Lock()",
        "trainer.sinks = {'live': socket.socketpair()}\ndb = sqlite3.connect(':memory:')",
        "def rows(): return db",
    )
    refusal = notebook.refusal("print(trainer, rows())\nprint(trainr)", pull=["modle"])
    assert "`trainer.logger.lock` is a lock" in refusal
    assert "`trainer.sinks['live'][0]` is a socket" in refusal
    assert "`db` is a database connection, and can't travel (db ← rows() ← line 2). Connect inside" in refusal
    assert "line 3: `trainr` is not defined. Did you mean `trainer`?" in refusal
    assert "--pull modle" in refusal


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("exec('def x(): pass')", "`x` is a function (x) whose source can't be found"),
        (
            "import threading\nx = (lambda lock: lambda: lock)(threading.RLock())",
            "`x.<closure>.lock` is a lock",
        ),
        ("class x:\n    log = open('log', 'w')", "`x.log` is a file open for writing"),
        ("x = [memoryview(b'')]", "`x[0]` is a memoryview that can't be pickled"),
        ("class S:\n    def __reduce__(self): return 'x'\nx = S()", "only this process knows by name"),
        ("x = {'shell': get_ipython()}", "`x['shell']` is the kernel itself"),
        ("import jupyter_dtrain as d\nx = [object.__new__(d.Job)]", "`x[0]` is a dtrain Job"),
        ("x = []\nfor _ in range(100_000): x = [x]", "`x` is nested too deeply"),
        (
            "import sys\nsys.setrecursionlimit(10**7)\nx = []\nfor _ in range(10**6): x = [x]",
            "nested too deeply",
        ),
    ],
)
def test_values_that_cannot_travel(notebook, cell, said):
    notebook.run(cell)
    assert said in notebook.refusal("print(x)")


def test_a_long_chain_of_objects_travels(notebook):
    notebook.run(
        "class Link: pass\nx = None\nfor _ in range(1000):\n    link = Link(); link.next = x; x = link"
    )
    assert notebook.answer("answer = 0\nwhile x: x, answer = x.next, answer + 1") == 1000


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("x = 1\ny = (2,\nz = 3", "Cell 1, line 3: SyntaxError"),
        (
            "if True:\nprint(1)",
            "line 3: IndentationError: expected an indented block after 'if' statement on line 2",
        ),
        ("return 1", "line 2: SyntaxError: 'return' outside function\n    return 1\n    ^"),
        (
            "x = 1\n%pip install rich",
            "line 3: %pip needs IPython, which a job doesn't have. Name the packages with --pip",
        ),
        ("%%capture\nx = 1", "line 2: %%capture needs IPython"),
    ],
)
def test_syntax_is_refused_by_cell_and_line(notebook, body, said):
    assert said in notebook.refusal(body)


@pytest.mark.parametrize(
    "body",
    [
        "try:\n    missing\nexcept NameError:\n    pass",
        "if len(''): missing",
        "def never(): return missing",
        "def make():\n    global made\n    made = 1\nmake()\nmade",
        "define()\nfrom_kernel",
        "globals()['made'] = 1\nmade",
        "from colorsys import *\nrgb_to_hls",
        "for n in range(2):\n    if n: later\n    later = 1",
        "import contextlib\nwith contextlib.suppress(NameError):\n    missing",
        "import sys\nif True: sys.exit()\nmissing",
        "[kept := n for n in range(1)]\nkept",
        "x = 0 and missing\ny = [missing for _ in ()]",
        "from __future__ import annotations\nx: missing = 1\ndef f(a: missing): pass",
        "print(__name__, __doc__, display, open)",
        "    x = 1\n    print(x)",
        "# nothing",
    ],
)
def test_no_false_alarm_about_undefined_names(notebook, body):
    notebook.run("def define():\n    global from_kernel\n    from_kernel = 1")
    job = notebook.pack(body)
    assert job.run(may_fail="sys.exit" in body).errors == ""


def test_a_name_that_may_be_undefined_is_a_warning(notebook):
    notebook.run("epochs = 1")
    (warning,) = notebook.pack("for _ in range(epochs):\n    print(epoch_s)").warnings
    assert warning == "Cell 2, line 3: `epoch_s` is not defined. Did you mean `epochs`?"


def test_a_value_that_the_cell_rebinds_is_left_behind_with_a_warning(notebook):
    notebook.run("log = open('log', 'w')\ndef note(): return log.write('ab')")
    job = notebook.pack("write = note\nlog = open('log', 'w')\nanswer = write()", pull=["answer"])
    assert "`log` is a file open for writing, so `log` stays behind" in job.warnings[0]
    assert job.run().answer() == 2


def test_a_value_that_the_cell_reads_before_rebinding_is_refused(notebook):
    notebook.run("stream = (n for n in range(3))")
    assert "`stream` is a generator" in notebook.refusal("stream = list(stream)")


def test_too_much_is_refused_naming_the_largest(notebook):
    notebook.write({"data/rows.csv": "x" * 300_000})
    notebook.run("table, small = bytes(900_000), 1")
    refusal = notebook.refusal("print(table, small, open('data/rows.csv'))", max_size=2**20)
    assert refusal.index("table ← line 2") < refusal.index("data/rows.csv") < refusal.index("--data")
    assert "small" not in refusal


@pytest.mark.parametrize(
    ("cell", "place"),
    [
        (f"x = {{'auth': ['Bearer {SECRET}']}}", "`x['auth'][0]`"),
        (f"x = ['a'] * 5000 + ['{SECRET}']", "`x[5000]`"),
        (f"import numpy\nx = numpy.array(['{SECRET}'])", "`x`"),
        (f"def x():\n    return '{SECRET}'", "cell 1, line 2"),
        (f"open('helper.py', 'w').write('KEY = \"{SECRET}\"')\nimport helper as x", "helper.py"),
    ],
)
def test_a_known_secret_is_refused_without_being_shown(notebook, cell, place):
    notebook.run(cell)
    refusal = notebook.refusal("print(x)", secrets={"KEY": SECRET})
    assert place in refusal and "--secret KEY" in refusal and SECRET not in refusal


def test_a_secret_looking_variable_is_known_without_being_named(notebook):
    notebook.run(f"import os\nos.environ['HF_TOKEN'] = '{SECRET}'\ntoken = os.environ['HF_TOKEN']")
    assert "--secret HF_TOKEN" in notebook.refusal("print(token)")
    assert "--secret HF_TOKEN" in notebook.refusal("pass", args=[f"--token={SECRET}"])


def test_a_secret_beside_a_definition_stays_behind(notebook):
    notebook.run(
        f"key = '{SECRET}'; double = lambda x: 2 * x; other = '{SECRET}'\ndef f(x='-'): return x\n# {SECRET}"
    )
    job = notebook.pack("answer = double(f())", pull=["answer"])
    assert not job.holds(SECRET)
    assert job.run().answer() == "--"


def test_a_progress_bar_and_the_kernels_history_are_refused_in_plain_words(notebook):
    notebook.run("from tqdm.auto import tqdm\nbar = tqdm(range(3))")
    refusal = notebook.refusal("bar.update(Out[1])")
    assert "`bar` is a progress bar" in refusal
    assert "`Out` is not defined. It is the kernel's own." in refusal


@pytest.mark.slow
def test_keras_objects_pack_alike_twice_and_are_refused_if_they_share_weights(notebook):
    notebook.run(
        "import keras, tensorflow as tf\nshared, rows = keras.layers.Dense(2), tf.data.Dataset.range(3)",
        "one, two = (keras.Sequential([keras.Input((2,)), shared, keras.layers.Dense(n)]) for n in (1, 2))",
    )
    first = notebook.pack("one").digest
    notebook.run("import time\ntime.sleep(2)")  # a zip file's clock ticks every two seconds
    assert notebook.pack("one").digest == first
    refusal = notebook.refusal("one, two, rows")
    assert "`two` is a Sequential that shares weights" in refusal
    assert "`rows` is a tf.data pipeline" in refusal
