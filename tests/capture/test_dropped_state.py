"""Tests values whose own pickles, or whose files alone, lack some of their state."""

import sqlite3

import pytest

from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.system import databases
from tests.capture.test_kinds import compare, notebooks
from tests.support.round_trip import Twins, with_magics


@pytest.fixture
def twins(tmp_path):
    pair = Twins(tmp_path)
    yield pair
    pair.close()


@pytest.mark.parametrize("cells", notebooks("dropped_state.ipy"))
def test_the_job_gives_the_kernels_answer(notebook, cells):
    compare(notebook, cells)


def test_a_sets_order_reaches_every_rank_and_python(notebook, other_python):
    notebook.run("settings = {'labels': set('abcdefghijkl')}")
    job = notebook.pack("answer = list(settings['labels'])", pull=["answer"])
    assert job.run(other_python, rank=1).answer() == notebook.value("list(settings['labels'])")


def test_an_episode_in_a_simulator_is_not_continued_from_nothing(notebook):
    notebook.run("""
import gymnasium, zlib
class Lander(gymnasium.Env, gymnasium.utils.EzPickle):
    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        self.world, self.gravity = zlib.compressobj(), 1
    def step(self, action): return self.gravity
env = Lander()
env.gravity = 5
env.reset(seed=0)
""")
    job = notebook.pack("env.step(0)")
    with pytest.raises(Refused, match="`env` is in the middle of an episode"):
        notebook.check(world_size=1)
    assert "Call reset()" in job.run(may_fail=True).errors
    assert notebook.answer("env.reset()\nanswer = env.step(0)") == 5
    assert notebook.check(world_size=1) == ()
    with_magics(notebook).run("%%dtrain submit\nenv.reset()\nenv.gravity += env.step(0)")
    with pytest.raises(AssertionError, match=r"Call reset\(\)"):
        notebook.run("env.step(0)")
    assert notebook.value("env.reset() or env.step(0)") == 10


def test_attributes_and_orders_come_back(twins):
    twins.run("""
        import numpy as np, pandas as pd
        class Signal(np.ndarray): pass
        wave, table, seen = np.zeros(2).view(Signal), pd.DataFrame({"a": [1]}), {"x", "y"}
        wave.rate, wave.notes, table.name = 1, [], "train"
        notes = wave.notes
    """)
    twins.submit("""
        wave[0], wave.rate, table.name, table["b"] = 3, 2, "test", 0
        wave.notes.append("loud"); seen.add("z"); seen.remove("x")
        half = wave[:1].copy(); half.rate = 9
        words = set("abcdefghijkl"); numbers = {word: number for number, word in enumerate(words)}
    """)
    twins.agree_on("wave.tolist(), wave.rate, notes, half.rate, table.name, list(table)")
    twins.agree_on("[numbers[word] for word in words], sorted(seen), type(seen) is set")


def test_writes_to_mapped_files_come_back_from_every_rank(twins):
    twins.run("import numpy as np\nrows = np.memmap('rows.bin', 'int8', 'w+', shape=2)")
    twins.plain.run("rows[:] = 1, 2\nmade = np.memmap('made.bin', 'int8', 'w+', shape=2)")
    twins.submitting.run("""%%dtrain submit --procs 2 --framework none
import os, time
if dtrain.rank() == 0:
    made = np.memmap('made.bin', 'int8', 'w+', shape=2)
    rows[0] = 1
else:
    while not rows[0]: time.sleep(0.01)
    time.sleep(0.5)  # rank 0 has most likely saved its variables by now
    rows[1] = 2
""")
    twins.run("made[1] = 5")
    twins.agree_on("rows.tolist(), open('rows.bin', 'rb').read(), open('made.bin', 'rb').read()")
    copy = "dtrain.get_job().result('rows')"
    twins.submitting.run(f"{copy}[0] = 9")
    twins.agree_on("rows.tolist()")


def test_a_database_travels_with_its_log_and_returns_to_open_connections(twins):
    twins.run("""
        import sqlite3
        kernels = sqlite3.connect("rows.db", isolation_level=None)
        kernels.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    """)
    add = "jobs = sqlite3.connect('rows.db', isolation_level=None)\n"
    add += "jobs.execute('INSERT INTO t SELECT sum(x) FROM t')"
    left_open = "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(jobs));"
    for ending in (left_open, "jobs.close()"):
        twins.submit(f"{add}\n{ending}")
        twins.run("kernels.execute('INSERT INTO t VALUES (10)')")
        twins.agree_on("kernels.execute('SELECT * FROM t').fetchall()")


def test_a_later_cell_waits_for_a_mapped_file_and_a_database(notebook):
    notebook.run("import numpy as np\nrows = np.memmap('rows.bin', 'int8', 'w+', shape=2)")
    notebook.run("from jupyter_dtrain.capture import Cell, Options, capture")
    body = "rows[0] = 1\nstorage = 'sqlite:///tuning.sqlite3'"
    assert notebook.value(f"capture(Cell({body!r}), Options(), globals()).effects.paths") == {
        "rows.bin",
        "tuning.sqlite3",
    }


def test_a_change_that_is_only_in_the_log_counts(tmp_path):
    path, copy = tmp_path / "rows.db", tmp_path / "copy.db"
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (x)")
    databases.copy_with_log(path, copy)
    assert databases.are_equal(path, copy)
    assert databases.is_companion(tmp_path / "rows.db-shm")
    connection.execute("INSERT INTO t VALUES ('word')")
    assert not databases.are_equal(path, copy)
    assert b"word" in databases.text_in(path, 100)
    databases.copy_with_log(path, copy)
    connection.close()
    assert databases.are_equal(path, copy)


@pytest.mark.slow
def test_an_accelerator_and_a_trainer_from_earlier_cells(notebook):
    earlier = """
import accelerate, torch, transformers
from transformers.utils.notebook import NotebookProgressCallback
callbacks = [NotebookProgressCallback()]
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16", cpu=True)
model, loader = accelerator.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(4, 1)))
"""
    body = """
answer = [len(loader), model(torch.ones(1)).item(), accelerator.gradient_accumulation_steps]
"""
    notebook.run(earlier)
    found = notebook.answer(body + "answer.append(type(callbacks[0]).__name__)")
    notebook.run(body)
    assert found == [*notebook.value("answer"), "ProgressCallback"]
