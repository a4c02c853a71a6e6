"""`job.result` gives the pulled variables of every rank."""

import json

import numpy as np
import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import submit

SECRET = "made-up-secret-9000"


def test_each_ranks_values_come_back_as_the_kernels_classes(notebook):
    body = """
offset = 10 * dtrain.rank()
meter.seen.append(offset)
def shift(value): return value + offset
"""
    notebook.run(
        "class Meter:\n    def __init__(self): self.seen = [1]\nmeter, same = Meter(), [7]",
        f"%%dtrain submit --nodes 2 --pull meter,shift,same --as job{body}",
        "meters = job.result('meter', rank='all')",
    )
    assert notebook.value("[(type(each) is Meter, each.seen) for each in meters]") == [
        (True, [1, 0]),
        (True, [1, 10]),
    ]
    assert notebook.value("job.result('shift', rank=1)(1), job.result(rank=1)['same']") == (11, [7])
    assert notebook.value("meter.seen") == [1, 0]
    assert dtrain.get_job().result("meter", rank=1).seen == [1, 10]  # this process has no such class


def test_what_a_rank_lacks_is_named(project, store, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    code = """
        rank = dtrain.rank()
        leaky = {"key": os.environ["KEY"] * rank}
        if rank != 1: some = rank
        if rank == 2: os._exit(0)
        if rank == 3:  # as on a full disk
            import resource
            some = os.urandom(1 << 20)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    """
    job = submit(code, procs=4, pull="leaky,some", secret="KEY")
    for name, rank, cause in [
        ("rank", 1, "keep only what --pull names, .* `some`.*--pull rank"),
        ("soem", "all", "Did you mean `some`"),
        ("some", 4, "has no rank 4. Its ranks are 0 to 3"),
        ("some", -1, "has no rank -1"),
        ("some", "1", 'expected the number of a rank, or "all"'),
        ("some", np.arange(2), 'expected the number of a rank, or "all"'),
        (1, 0, "expected the name of one variable. Give a rank as rank=N"),
        ("some", "all", "`some` was not defined on rank 1"),
        ("leaky", 1, r"On rank 1: `leaky\['key'\]` holds the secret KEY"),
        ("some", 2, "Rank 2 of job .* exited or was lost"),
        ("some", 3, r"On rank 3: `some` could not be saved \(File too large\)"),
    ]:
        with pytest.raises(dtrain.DTrainError, match=cause):
            job.result(name, rank=rank)
    assert (job.result("rank", rank=0), job.result("leaky")) == (0, {"key": ""})
    results = store.folder(job.id).results
    assert not any(SECRET.encode() in each.read_bytes() for each in results.rglob("*") if each.is_file())

    summary = json.loads((results / "changes.json").read_bytes())
    del summary["has_other_ranks"]
    (results / "changes.json").write_text(json.dumps(summary))
    with pytest.raises(dtrain.DTrainError, match="earlier jupyter-dtrain"):
        job.result("some", rank=2)


def test_a_function_returns_a_small_value_from_every_rank(notebook, store):
    notebook.run(
        "def work(): return [0, 1, None, bytes(2 << 20)][dtrain.rank()]",
        "job = dtrain.submit(work, procs=4)",
    )
    assert notebook.value("[job.result(rank=rank) for rank in range(3)]") == [0, 1, None]
    with pytest.raises(AssertionError, match="On rank 3: The function returned more than 1 MiB"):
        notebook.run("job.result(rank='all')")
    assert not (store.folder(dtrain.get_job().id).results / "ranks/2").exists()


def test_each_trial_has_its_own_ranks(notebook):
    notebook.run(
        "n = 0", "%%dtrain submit --procs 2 --sweep n=10,20 --pull mine --as sweep\nmine = n + dtrain.rank()"
    )
    assert notebook.value("[trial.result('mine', rank='all') for trial in sweep]") == [[10, 11], [20, 21]]
