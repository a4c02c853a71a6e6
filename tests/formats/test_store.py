"""Today's code opens what the release of format version 1 left on this machine."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import Gate, command, submit, until, write

pytestmark = pytest.mark.slow

DEFINITIONS = """
    import collections, dataclasses, enum, functools, logging, pathlib, re, typing
    import numpy as np, torch
    from jupyter_dtrain import log

    class Phase(enum.Enum):
        TRAIN, TEST = 1, 2

    @dataclasses.dataclass(frozen=True)
    class Config:
        rate: float
        phase: Phase = Phase.TRAIN

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(2))

        def forward(self, x):
            return self.weight @ x

    net = Net()
"""
TRAINING = """
    %%dtrain submit --wait --name old --pull net,optimiser,kept
    optimiser = torch.optim.SGD(net.parameters(), 1.0, momentum=0.5)
    net(torch.tensor([1.0, 2.0])).backward()
    optimiser.step()
    dtrain.log(step=1, loss=0.25)
    print("trained")
    pathlib.Path("notes.txt").write_text("done")

    class Row(typing.NamedTuple):
        size: int

    @dataclasses.dataclass
    class Report:
        rows: list

        @functools.cached_property
        def total(self):
            return sum(row.size for row in self.rows)

    grid = np.arange(6).reshape(2, 3)
    kept = {
        "config": Config(0.1, Phase.TEST), "report": Report([Row(2), Row(3)]), "grid": grid, "row": grid[1],
        "double": lambda x: 2 * x, "logger": logging.getLogger("old"), "pattern": re.compile("a+"),
        "counts": collections.defaultdict(lambda: 7), "here": pathlib.Path("notes.txt").absolute(),
        "log": log,
    }
"""


def test_results_that_hold_the_notebooks_classes(release, start_kernel, project):
    with release.installed():
        old = start_kernel()
    assert old.value("hasattr(dtrain.Job, 'result') and dtrain.Job.__module__") == "jupyter_dtrain.jobs.job"
    old.run(DEFINITIONS)
    old.run(TRAINING)

    job = dtrain.get_job("old")
    assert (job.state, job.logs(0), job.artifacts()) == ("succeeded", "trained\n", ["notes.txt"])
    assert [(row["step"], row["loss"]) for row in job.metrics()] == [(1, 0.25)]
    kernel = start_kernel()
    kernel.run(DEFINITIONS)
    kernel.run("%dtrain pull old")
    for expression, expected in {
        "type(net) is Net, net.weight.tolist()": (True, [-1, -2]),
        "optimiser.state[net.weight]['momentum_buffer'].tolist()": [1, 2],
        "kept['config'] == Config(0.1, Phase.TEST)": True,
        "kept['report'].total, repr(kept['report'].rows[0])": (5, "Row(size=2)"),
        "kept['row'].tolist(), np.shares_memory(kept['row'], kept['grid'])": ([3, 4, 5], True),
        "kept['double'](4), kept['counts']['new'], kept['pattern'].pattern": (8, 7, "a+"),
        "kept['logger'].name, kept['log'] is log, str(kept['here'])": ("old", True, f"{project}/notes.txt"),
    }.items():
        assert kernel.value(f"({expression})") == expected, expression
    assert "succeeded" in kernel.run("%dtrain status old").card["text/html"]


def test_a_result_that_holds_the_jobs_get_ipython(release, start_kernel, project):
    with release.installed():
        old = start_kernel()
    old.run("%%dtrain submit --wait --name old --pull kept\nkept = [get_ipython, display]")
    for kernel in (old, start_kernel()):
        kernel.run("%dtrain pull old")
        assert kernel.value("kept[0]().getoutput('echo here').s") == "here"


def test_a_sweep_goes_on_with_the_trials_that_were_queued(release, project, store):
    gate = Gate(project)
    script = write(
        "train.py",
        f"""
        import argparse, jupyter_dtrain as dtrain
        parser = argparse.ArgumentParser()
        parser.add_argument("--rate", type=int)
        rate = parser.parse_args().rate
        if rate == 2:
            print("held")
            {gate.code}
        dtrain.log(score=10 * rate)
        """,
    )
    sweep_id = release.submit(script, "--detach", sweep="rate=1,2,3", max_parallel=1)
    until(lambda: any(b"held" in path.read_bytes() for path in store.home.glob("jobs/*/out/events/*/*")))
    kill_processes_of_the_release(store)
    gate.open()
    sweep = dtrain.get_job(sweep_id).wait()
    assert [(row["rate"], row["score"]) for row in sweep.table()] == [(1, 10), (2, 20), (3, 30)]


def test_a_running_job_may_be_quiet_and_brings_its_results(release, project, store, monkeypatch):
    monkeypatch.setenv("DTRAIN_HEARTBEAT_LIMIT", "2")
    gate = Gate(project)
    script = write("train.py", f"print('held')\n{gate.code}\nscore = 7")
    job_id = release.submit(script, "--detach", pull="score")
    until(lambda: any(b"held" in path.read_bytes() for path in store.home.glob("jobs/*/out/events/*/*")))
    kill_processes_of_the_release(store)
    job = dtrain.get_job(job_id)
    with pytest.raises(TimeoutError):
        job.wait(timeout=6)  # its agents write no heartbeats, and must not count as lost
    gate.open()
    assert job.result() == {"score": 7}
    assert json.loads(command("status", job_id, "--json").stdout)["kept"] == ["score"]


def kill_processes_of_the_release(store):
    """Kills its followers and schedulers, as a restart would, and leaves the agents."""
    for process in psutil.process_iter(["cmdline"]):
        line = " ".join(process.info["cmdline"] or ())
        if "from jupyter_dtrain.jobs." in line and str(store.home) in line:
            os.kill(process.pid, signal.SIGKILL)


def test_a_checkpoint_resumes(release, project):
    code = """
        saved = dtrain.checkpoint_dir() / "epoch"
        print("found", saved.exists() and saved.read_text())
        saved.write_text("7")
        """
    old = release.submit(write("old.py", "\n        import jupyter_dtrain as dtrain" + code), "--wait")
    assert submit(code, resume=old).wait().logs(0) == "found 7\n"


def test_settings_and_an_export(release, project):
    write("dtrain.toml", '[defaults]\nprocs = 2\n\n[profiles.long]\ntimeout = "2h"\nenv = { SIZE = "big" }\n')
    script = write("train.py", "import os\nprint(os.environ['SIZE'], os.environ['WORLD_SIZE'])")
    release.command("export", "job", "--profile=long", str(script))
    assert "big 2" in subprocess.check_output([sys.executable, "job"], text=True)
    command("export", "job", "--profile=long", "--procs=1", str(script))  # replaces the old export
    assert "big 1" in subprocess.check_output([sys.executable, "job"], text=True)

    old = release.submit(script, "--wait", profile="long")
    before = json.loads(release.command("status", old, "--json").stdout)
    after = json.loads(command("status", old, "--json").stdout)
    assert {key: after[key] for key in before} == before
