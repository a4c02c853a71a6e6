"""What is not bound, or can't come back, costs nothing else and is never silently stale."""

import shutil

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.changes import apply
from jupyter_dtrain.runtime.changes.baseline import Baseline
from tests.support.jobs import write


def error_of(notebook, cell):
    with pytest.raises(AssertionError) as failure:
        notebook.run(cell)
    return str(failure.value)


def test_names_narrow_it_to_what_shares_objects_with_them_and_the_rest_is_kept(notebook):
    notebook.run("model, history, step = [0], [], 0\noptimizer = {'params': model}")
    notebook.run(
        "%%dtrain submit --pull model\n"
        "model[0] += 1; optimizer['steps'] = 1; schedule = [optimizer]; history.append(1); step = 5"
    )
    assert notebook.value("optimizer, schedule[0] is optimizer, history, step") == (
        *({"params": [1], "steps": 1}, True, [], 0),
    )
    assert notebook.value("dtrain.get_job().result('history'), history") == ([1], [])
    notebook.run("alias = history", "%dtrain pull history step")
    assert notebook.value("alias, step") == ([1], 5)


def test_none_binds_nothing_until_it_is_pulled(notebook, project):
    write("dtrain.toml", '[defaults]\npull = "none"')
    notebook.run(
        "seen = []\nalias = seen", "%%dtrain submit\nseen.append(1); n = 2; open('file', 'w').close()"
    )
    assert (notebook.value("seen, 'n' in globals()"), (project / "file").exists()) == (([], False), False)
    assert dtrain.get_job().result() == {"seen": [1], "n": 2}
    notebook.run("%dtrain pull")
    assert (notebook.value("alias, n"), (project / "file").exists()) == (([1], 2), True)
    notebook.run("%%dtrain submit --pull all\nn += 1")
    assert notebook.value("n") == 3
    assert "not a mixture" in error_of(notebook, "%%dtrain submit --pull none,n\nn += 1")
    assert "did not keep `m`" in error_of(notebook, "%dtrain pull last m")


def test_what_cannot_come_back_is_explained_to_the_cell_that_uses_it(notebook, store):
    notebook.run(
        "import os, threading, types\nos.environ['HUB_TOKEN'] = 'sword' + 'fish-0123'\n"
        "model, guard = types.SimpleNamespace(weight=0), 'old'\ndef use(): return guard.locked()"
    )
    notebook.run(
        "%%dtrain submit --secret HUB_TOKEN\n"
        "open('/'.join([str(dtrain.output_dir()), 'only_there.py']), 'w').write('class Thing: pass')\n"
        "import sys; sys.path.append(str(dtrain.output_dir())); import only_there\n"
        "guard = model.lock = threading.Lock(); model.weight = 1; shared = [1]\n"
        "report = {'score': 0.9, 'key': os.environ['HUB_TOKEN'], 'shared': shared}\n"
        "foreign, locks = [only_there.Thing(), shared], {os.environ['HUB_TOKEN']: threading.RLock()}"
    )
    results = store.folder(dtrain.get_job().id).results
    assert not any(b"swordfish" in file.read_bytes() for file in results.iterdir())
    assert notebook.value("model.weight, report['score'], report['shared'] is shared") == (1, 0.9, True)
    assert notebook.value("__import__('sys').stderr.getvalue().count('come back')") == 0
    for cell in ("copy = guard", "use()", "with model.lock: pass"):
        assert "is a lock, so it did not come back" in error_of(notebook, cell)
    assert "`report['key']` holds the secret HUB_TOKEN" in error_of(notebook, "report['key'].upper()")
    assert "Install only_there here" in error_of(notebook, "foreign")


def test_what_is_over_the_limit_is_never_read_stale(notebook):
    notebook.run("log, small, big = [], [], 'old'\nholder = {'log': log}")
    body = "log.append(bytes(200_000)); small.append(1); big = bytes(200_001)"
    notebook.run(f"%%dtrain submit --max-size 100k\n{body}")
    assert notebook.value("small") == [1]
    for cell in ("len(big)", "len(log)", "len(log)", "print(holder)"):
        assert "over --max-size" in error_of(notebook, cell)
    notebook.run("del holder", "log = []", "len(log)")
    notebook.run(f"%%dtrain submit --max-size 100k --pull big\n{body}")
    assert notebook.value("len(big)") == 200_001


def test_damaged_results_change_nothing(notebook, store):
    notebook.run("import numpy\nnumbers, steps = numpy.zeros(10**6), []\nmodel = [numbers, steps]")
    notebook.run("%%dtrain submit --pull none\nmodel[0] += 1; model[1].append(1)")
    results = store.folder(dtrain.get_job().id).results
    max(results.iterdir(), key=lambda file: file.stat().st_size).write_bytes(b"cut")
    notebook.run("%dtrain pull")
    assert notebook.value("float(numbers.sum()), steps") == (0, [])
    assert "is cut short" in error_of(notebook, "model")
    shutil.rmtree(results)
    assert "before it had saved its results" in error_of(notebook, "%dtrain pull")


def test_an_update_that_fails_half_way_is_undone():
    theirs, ours = ({0: [1], 1: {"a": 1}, 2: bytearray(b"ab")} for _ in range(2))
    job, kernel = Baseline(theirs), Baseline(ours)
    job.take({})
    kernel.take({})
    theirs[0].append(2), theirs[1].clear(), theirs[2].extend(b"c")
    updates = sorted(job.changes().updates)
    with memoryview(ours[2]), pytest.raises(BufferError):
        apply.apply_updates(kernel, updates, {})
    assert ours == {0: [1], 1: {"a": 1}, 2: b"ab"}
    apply.apply_updates(kernel, updates, {})
    assert ours == theirs
