"""Sweeps that really run, on this machine."""

import json
import os
import re
import shutil
import signal
import subprocess
import textwrap

import nbformat
import psutil
import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.system.machine import usable_cores
from jupyter_dtrain.store.sweep_folder import SweepFolder
from tests.support.jobs import COMMAND, Gate, command, follower_pid, kill_follower, submit, until, write
from tests.support.notebooks import EXAMPLES, papermill, write_notebook

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def schedulers(sweep_id):
    lines = ((each, " ".join(each.info["cmdline"] or ())) for each in psutil.process_iter(["cmdline"]))
    return [each for each, line in lines if "sweep_scheduler" in line and sweep_id in line]


def folders(store, sweep_id):
    """Returns the trials' folders. Reading those starts no follower."""
    return list(SweepFolder(store, sweep_id).trials())


def test_a_cell_runs_its_grid_from_one_capture(kernel, project, store):
    gate = Gate(project)
    kernel.run(
        """
        from pathlib import Path
        lr, folder, padding = 0.5, Path("none"), bytes(2_000_000)
        def loss(): return {1: 3.0, 2: 1.0, 3: float("nan")}[lr]
        """
    )
    cell = f"""
        %%dtrain submit --sweep lr=1,2,3,4 --sweep width=8 --sweep folder=a --procs 2 --max-parallel 2 \\
            --pull model --as sweep --name grid
        {gate.code}
        model = (lr, width, str(folder / "x"), len(padding))
        print(f"rank {{dtrain.rank()}} has {{lr}}")
        dtrain.log(loss=loss(), **{{f"extra{{n}}": -lr for n in range(14)}})
    """
    output = kernel.run(cell, cell_id="a")
    sweep = dtrain.get_job("grid")
    assert isinstance(sweep, dtrain.Sweep)
    until(lambda: [job.state for job in sweep] == ["running", "running", "pending", "pending"])
    assert f"attaches to sweep {sweep.id}" in kernel.run(cell, cell_id="a").stderr
    activities = [each["activity"] for each in json.loads(command("status", "--json").stdout)["trials"]]
    assert [each.startswith("queued") for each in activities] == [False, False, True, True]
    assert sweep[3].logs() == ""
    with pytest.raises(TimeoutError, match="4 of 4 trials to go"):
        sweep.wait(timeout=0)
    assert sweep[0].id in command("logs", "grid", check=False).stderr
    assert "Cancel it first" in command("delete", "grid", check=False).stderr
    gate.open()

    assert kernel.value('sweep.best("loss").result("model")') == (2.0, 8, "a/x", 2_000_000)
    assert kernel.value('("model" in globals(), "width" in globals(), lr)') == (False, False, 0.5)
    kernel.read_until(lambda: "failed" in output.card["text/plain"] and "nan" in output.card["text/plain"])
    assert "3 succeeded" in kernel.run("sweep").card["text/plain"]
    assert "rank 1 has 3.0" in sweep[2].logs()
    assert (sweep.best("loss", mode="max"), sweep.best("extra13")) == (sweep[0], sweep[2])
    with pytest.raises(dtrain.DTrainError, match="Did you mean loss"):
        sweep.best("los")
    with pytest.raises(dtrain.JobFailed, match=r"(?s)of 4 trials: 1 failed.*lr=4.0.*KeyError"):
        sweep.wait()
    table = sweep.table()
    assert [(row["lr"], row["state"], str(row["loss"])) for row in table] == [
        (1, "succeeded", "3.0"),
        (2, "succeeded", "1.0"),
        (3, "succeeded", "nan"),
        (4, "failed", "None"),
    ]
    assert repr(table).split()[:6] == ["id", "state", "lr", "width", "folder", "loss"]
    assert table._repr_html_().count("<tr>") == 5

    first, *_, last = (each.paths.bundle for each in folders(store, sweep.id))
    files = [path.relative_to(first) for path in first.rglob("*") if path.is_file()]
    own = [str(path) for path in files if path.suffix != ".pyc" and not (first / path).samefile(last / path)]
    assert own == ["swept.json"]
    # A sweep's folder stays while its scheduler's lock is held, as it is by each follower on its way out.
    until(lambda: not any(each.follower_lock().held() for each in folders(store, sweep.id)))
    until(lambda: not SweepFolder(store, sweep.id).scheduler_lock().held())
    sweep[0].delete()
    assert [job.name for job in sweep] == ["grid-1", "grid-2", "grid-3"]
    assert command("delete", sweep.id).stdout == f"Deleted sweep {sweep.id}.\n"
    assert (store.ids(), list(store.home.glob("sweeps/*")), list(store.blobs.iterdir())) == ([], [], [])


def test_the_queue_moves_with_nobody_watching_whatever_is_killed(project, store):
    gate, diary = Gate(project), project.parent / f"{project.name}.diary"
    write(
        "train.py",
        f"""
        import argparse, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--batch-size")
        size = parser.parse_args().batch_size
        print("start", size, len(os.environ["KEY"]), file=open({str(diary)!r}, "a"), flush=True)
        {gate.code}
        print("end", size, file=open({str(diary)!r}, "a"), flush=True)
        """,
    )
    words = ["train.py", "--sweep", "batch_size=1,2,3,4", "--secret", "KEY", "--detach"]
    sweep_id = command("submit", *words, env={**os.environ, "KEY": "open-sesame"}).stdout.strip()
    first, _, third, _ = trials = folders(store, sweep_id)
    until(diary.exists)
    assert [each.follower_lock().held() for each in trials[1:]] == [False] * 3

    (scheduler,) = schedulers(sweep_id)
    marked_at = third.snapshot().as_of
    scheduler.kill()
    # The next marks the queue once it has the secret. Till then only the follower has that.
    until(lambda: third.snapshot().as_of != marked_at)
    assert set(schedulers(sweep_id)) - {scheduler}
    killed = follower_pid(first.id)
    os.kill(killed, signal.SIGKILL)
    until(lambda: follower_pid(first.id) != killed)
    dtrain.get_job(third.id).cancel()
    dtrain.get_job(third.id).delete()
    gate.open()
    until(lambda: trials[-1].finished)
    assert diary.read_text().splitlines() == [
        line for size in (1, 2, 4) for line in (f"start {size} 11", f"end {size}")
    ]
    until(lambda: not schedulers(sweep_id))
    assert not any(b"open-sesame" in path.read_bytes() for path in store.home.rglob("*") if path.is_file())


def test_a_reader_restarts_the_queue_if_it_has_the_secrets(project, store, monkeypatch):
    gate = Gate(project)
    monkeypatch.setenv("KEY", "open-sesame")
    sweep = submit(f"{gate.code}\nprint(n)", sweep={"n": [1, 2]}, secret="KEY")
    first, _ = folders(store, sweep.id)
    until(first.sent.exists)
    monkeypatch.delenv("KEY")
    (follower := psutil.Process(follower_pid(first.id))).suspend()  # or it would replace the scheduler
    until(lambda: follower.status() == psutil.STATUS_STOPPED)
    for scheduler in schedulers(sweep.id):
        scheduler.kill()
    until(lambda: not SweepFolder(store, sweep.id).scheduler_lock().held())
    kill_follower(first.id)
    gate.open()
    with pytest.raises(dtrain.DTrainError, match="needs KEY"):
        sweep[1].wait()
    monkeypatch.setenv("KEY", "open-sesame")
    assert dtrain.get_job(sweep[1].id).wait().logs(0) == "2\n"


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_cancelling_or_killing_its_owner_starts_nothing_more(store, how):
    write("train.py", "import time\ntime.sleep(600 + n)")
    words = ["submit", "train.py", "--sweep", "n=1,2,3"]
    with subprocess.Popen([*COMMAND, *words], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as owner:
        sweep_id = owner.stderr.readline().split()[1].decode()
        trials = folders(store, sweep_id)
        until(trials[0].sent.exists)
        if how == "kill":
            owner.kill()
        else:
            assert command("cancel", "last").stdout == f"Sweep {sweep_id} is cancelled.\n"
            assert b"of 3 trials: 3 cancelled" in owner.stderr.read()
        assert owner.wait() != 0
    until(lambda: all(each.finished for each in trials))
    assert [each.snapshot().state for each in trials] == ["cancelled"] * 3
    assert [each.follower_log.exists() for each in trials] == [True, False, False]


def test_a_function_takes_keywords_and_globals_and_a_trial_may_retry(project):
    write(
        "search.py",
        """
        import os, jupyter_dtrain as dtrain
        def train(base, rate=0.5):
            if rate == 2 and not os.path.exists(once):
                open(once, "w").close()
                os.kill(os.getpid(), 9)
            return base + rate * scale
        once = os.environ["TMPDIR_OF_TEST"] + "/once"
        sweep = dtrain.submit(train, 100, sweep={"rate": "1,2", "scale": [10]}, max_parallel=2, retries=1)
        print([job.result() for job in sweep.wait()])
        """,
    )
    (outside := project.parent / f"{project.name}-marks").mkdir()
    env = {**os.environ, "TMPDIR_OF_TEST": str(outside)}
    done = subprocess.run([COMMAND[0], "search.py"], env=env, capture_output=True, text=True)
    assert done.stdout == "[110.0, 120.0]\n", done.stderr
    assert (outside / "once").exists()


def test_a_notebook_takes_parameters_and_trials_divide_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write_notebook("import os\nprint('got', kind, size, os.environ['OMP_NUM_THREADS'])")
    with pytest.warns(UserWarning, match="The parameters cell has no size, kind"):
        sweep = dtrain.submit("in.ipynb", parameters={"size": 3}, sweep={"kind": ["a", "b"]}, max_parallel=2)
    threads = max(1, usable_cores() // 2)
    assert [job.logs(0) for job in sweep.wait()] == [f"got {kind} 3 {threads}\n" for kind in "ab"]
    copy = nbformat.read(sweep[1].download("out") / "in.ipynb", as_version=4)
    assert "kind = 'b'" in copy.cells[1].source


def test_a_rehearsal_tries_the_first_trial(store):
    code = "dtrain.log(loss=1 / n)"
    with pytest.raises(dtrain.DTrainError, match="ZeroDivisionError"):
        submit(code, sweep={"n": [0, 1]}, rehearse=True)
    assert "ehears" in submit(code, sweep={"n": [1, 0]}, rehearse=True, dry_run=True)
    assert store.ids() == []


def test_each_trial_resumes_from_the_same_checkpoint():
    saver = submit("(dtrain.checkpoint_dir() / 'step').write_text('7')").wait()
    code = "step = dtrain.checkpoint_dir() / 'step'\nprint(step.read_text(), n)\nstep.write_text('8')"
    sweep = submit(code, sweep={"n": [1, 2]}, resume=saver)
    assert [job.logs(0).splitlines()[-1] for job in sweep.wait()] == ["7 1", "7 2"]


@pytest.mark.example
def test_the_example_finds_a_good_model():
    shutil.copy(EXAMPLES / "10-sweep.ipynb", "in.ipynb")
    code, outputs = papermill("-y", "{widths: [64], epochs: 8}")
    assert code == 0, outputs
    printed = "".join(each.get("text", "") for each in outputs)
    assert float(re.search(r"held-out digits: ([\d.]+)%", printed)[1]) >= 90
    assert len({row["loss"] for row in dtrain.get_job().table()}) == 2


def test_best_and_table_know_every_metric_however_many_there_are():
    code = """
        for layer in range(300 if score == 2 else 3):
            dtrain.log(**{f"{'block.' * 20}{layer}": layer})
        dtrain.log(score=score)
        """
    write("grid.py", "import jupyter_dtrain as dtrain\n" + textwrap.dedent(code))
    sweep = dtrain.submit("grid.py", sweep="score=1,2", max_parallel=2)
    assert sweep.best("score", "max") == sweep[1]
    assert sweep.table()[1][f"{'block.' * 20}299"] == 299
