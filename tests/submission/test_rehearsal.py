"""--rehearse, with real agents. Remote jobs are only planned and rehearsed, so nothing is ever sent."""

import contextlib
import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from jupyter_dtrain import capture, context
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.spec.layers import Layer
from jupyter_dtrain.submission.config import make_config
from jupyter_dtrain.submission.plan import make_plan
from jupyter_dtrain.submission.rehearsal import rehearse, watch
from jupyter_dtrain.submission.rehearsal.watch import StepCounter
from tests.support.jobs import command, require, status, submit, until, write

VERTEX = {"backend": "vertex", "project": "some-project", "region": "us-central1", "staging": "gs://bucket/x"}
IMPORTS = "import os, sys, time, jupyter_dtrain as dtrain\n"
LOOP = "\nwhile True: dtrain.log(loss=1); time.sleep(0.02)\n"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rehearsing_in(folder):
    """Returns the processes whose temporary folder is inside `folder`."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(f"{folder}/"):
                found.append(process)
    return found


@pytest.fixture
def report_of(project, store, tmp_path_factory, monkeypatch):
    """Returns a function that rehearses code, checks that the bundle is unchanged, and returns the report."""
    monkeypatch.setattr(watch, "_FOR_SILENT_RANKS", 60)  # a crowded machine may start one late

    def run(code, **flags):
        script = write("train.py", IMPORTS + code)
        config = make_config(Layer({"framework": "none", **flags}), (), {}, [])
        plan = make_plan(store, capture.Script(str(script)), config, context.origin(), {})
        folder = tmp_path_factory.mktemp("draft")
        (folder / "blobs").mkdir()
        plan.write_bundle(folder / "bundle", folder / "blobs", None)
        before = contents(folder)
        try:
            plan_notes = rehearse(plan, folder / "bundle", lambda line: None)
        finally:
            assert contents(folder) == before
        return "\n".join((*plan_notes.notes, *plan_notes.warnings))

    return run


def test_two_ranks_run_apart_from_the_users_files_and_variables(report_of, project, tmp_path, monkeypatch):
    write("corpus/a.txt", "mine")
    write("elsewhere.txt", "mine too")
    (project / "corpus/link").symlink_to("../elsewhere.txt")
    (project / "corpus/broken").symlink_to("nowhere")
    write("helper.py", "")
    for name in ("AWS_SECRET_ACCESS_KEY", "MY_TOKEN"):
        monkeypatch.setenv(name, f"value-of-{name}")
    said = report_of(
        f"""
import helper, subprocess
assert dtrain.world_size() == 2 and os.environ["DTRAIN_REHEARSAL"]
assert os.environ["GIVEN"] == "1" and os.environ["MY_TOKEN"].startswith("value")
assert "AWS_SECRET_ACCESS_KEY" not in os.environ and not os.listdir(os.environ["HOME"])
assert sorted(os.listdir("data")) == ["a.txt", "link"]
for path in ("data/a.txt", "data/link", "helper.py", dtrain.output_dir() / "model"):
    open(path, "w").write("spoilt")
child = subprocess.Popen(["/bin/sleep", "999"], env={{}})
with open(f"{tmp_path}/seen-{{dtrain.rank()}}", "w") as seen:
    print(os.getpid(), child.pid, os.getcwd(), file=seen)
{LOOP}""",
        **VERTEX,
        nodes=8,
        procs=2,
        env={"GIVEN": "1"},
        secret=["MY_TOKEN"],
        data={"data": "corpus"},
    )
    assert re.fullmatch(r"Rehearsed on 2 of 16 ranks: it made 3 steps in [\d.]+ s, with no error\.", said)
    assert [Path(name).read_text() for name in ("corpus/a.txt", "elsewhere.txt")] == ["mine", "mine too"]
    assert not Path("helper.py").read_text()
    for rank in (0, 1):
        *pids, folder = (tmp_path / f"seen-{rank}").read_text().split()
        assert not os.path.exists(folder)
        until(lambda pids=pids: not any(psutil.pid_exists(int(pid)) for pid in pids))


def test_a_failure_stops_the_submit_and_a_pass_goes_on_the_card(project, store, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "1")
    monkeypatch.setenv("MY_TOKEN", "hush-hush-hush")
    # Rank 0 makes no steps, or the rehearsal could pass before a slow rank 1 has begun.
    code = "print(os.environ['MY_TOKEN'])\nif dtrain.rank(): os.environ['ONLY_HERE']\ntime.sleep(999)"
    write("train.py", IMPORTS + code)
    done = command("submit", "train.py", "--nodes=2", "--rehearse", "--secret=MY_TOKEN", check=False)
    said = done.stderr
    assert done.returncode
    assert "nothing was launched: rank 1 failed in train.py, line 3: KeyError: 'ONLY_HERE'" in said
    assert "Traceback" in said and "ONLY_HERE is set here, but not in the job" in said
    assert "rank 1 printed" in said and "hush-hush" not in said and "jupyter_dtrain/" not in said
    assert [path.name for path in store.home.rglob("*") if path.is_file()] == ["blobs.lock"]

    job = submit("print('for real' * ('DTRAIN_REHEARSAL' not in os.environ))", rehearse=True).wait()
    assert job.logs(0) == "for real\n"
    assert "Rehearsed on 1 rank: it ran to its end" in str(status(job))


GPU, REMOTE_DATA = {"accelerator": "T4"}, {"data": {"data": "gs://bucket/data"}}
EXCUSED = {
    "gpu": ("raise AssertionError('Torch not compiled with CUDA enabled')", GPU, "needs a GPU"),
    "bare assert": ("gpus = 0\nassert gpus", GPU, "needs a GPU"),
    "exit": ("print('No GPU!', flush=True); os._exit(2)", GPU, "needs a GPU"),
    "data": ("open('data/train.csv')", REMOTE_DATA, "only at gs://bucket/data"),
    "package": ("import only_there", {"pip": ["only-there"]}, "(only-there)"),
    "setup": ("open('made.txt')", {"setup": ["touch made.txt"]}, "--setup"),
    "image": ("import only_there", {"image": "example.invalid/image:1"}, "image"),
    "secret": (
        "os.environ['KEY']",
        {"secret": ["KEY=projects/p/secrets/key/versions/1"], "service_account": "a@b"},
        "secret KEY",
    ),
    "size": ("assert dtrain.world_size() == 4", {"nodes": 4}, "number of ranks"),
    "memory": ("bytearray(1 << 60)", {}, "memory"),
    "mount": ("open('/gcs/bucket/file')", {}, "own folders"),
}
UNEXCUSED = {
    "typo before the gpu": ("modle.cuda()", GPU, "NameError"),
    "misspelt attribute": ("os.cuda", GPU, "AttributeError"),
    "gpu not asked for": ("raise RuntimeError('Found no NVIDIA driver')", {}, "NVIDIA"),
    "another file": ("open('data.yaml')", REMOTE_DATA, "data.yaml"),
    "package that is here": ("import nmupy", {"pip": ["psutil"]}, "nmupy"),
    "size as here": ("assert dtrain.world_size() == 4", {"nodes": 2}, "AssertionError"),
}


@pytest.mark.parametrize(("code", "flags", "cause"), EXCUSED.values(), ids=EXCUSED)
def test_a_failure_for_what_only_the_nodes_have_is_unchecked(report_of, code, flags, cause):
    first = report_of(code, **VERTEX, **flags).splitlines()[0]
    assert first.startswith("Unchecked") and cause in first and "That may be why rank" in first


@pytest.mark.parametrize(("code", "flags", "cause"), UNEXCUSED.values(), ids=UNEXCUSED)
def test_what_the_nodes_would_not_mend_still_fails(report_of, code, flags, cause):
    with pytest.raises(Refused, match=f"nothing was launched: rank . failed.*{cause}"):
        report_of(code, **VERTEX, **flags)


def test_a_run_without_error_still_names_all_that_it_left_out(report_of, tmp_path, monkeypatch):
    monkeypatch.setenv("DTRAIN_REHEARSAL_DATA", "1K")
    write("large/file", "x" * 2000)
    data = {"data": "gs://bucket/data", "large": "large"}
    flags = {**VERTEX, **GPU, "data": data, "pip": ["psutil<1"], "setup": [f"touch {tmp_path}/ran"]}
    note, *warnings = report_of("assert not os.path.lexists('large')", **flags).splitlines()
    assert "ran to its end" in note and not (tmp_path / "ran").exists()
    for warning, cause in zip(warnings, ["GPU", "gs://", "too large", "psutil<1", "--setup"], strict=True):
        assert warning.startswith("Unchecked") and cause in warning
    in_place = {str(tmp_path): str(tmp_path)}
    assert "could write to the real" in report_of(f"open('{tmp_path}/ran', 'w')", data=in_place)
    assert not (tmp_path / "ran").exists()


def test_no_progress_within_the_limit_is_unchecked(report_of, monkeypatch):
    monkeypatch.setenv("DTRAIN_REHEARSAL_LIMIT", "0.5")
    assert re.fullmatch("Unchecked.*showed no progress.*", report_of("print('hello'); time.sleep(999)"))
    monkeypatch.setenv("DTRAIN_REHEARSAL_LIMIT", "soon")
    with pytest.raises(Refused, match="DTRAIN_REHEARSAL_LIMIT=soon"):
        report_of("")


def test_a_rank_that_reports_is_waited_for(report_of):
    with pytest.raises(Refused, match=r"rank 1 failed.*ZeroDivisionError"):
        report_of("if dtrain.rank(): dtrain.log(loss=1); time.sleep(1); 1 / 0" + LOOP, procs=2)


def test_gpus_are_given_only_to_a_job_that_asks_and_only_one_to_a_rank(report_of, tmp_path, monkeypatch):
    write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: a'; echo 'GPU 1: b'").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    sees = "if os.environ['CUDA_VISIBLE_DEVICES'] != {}: wrong".format
    assert "Unchecked" not in report_of(sees("str(dtrain.rank())"), **VERTEX, **GPU, nodes=2)
    assert "Unchecked" not in report_of(sees("''"), **VERTEX)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "needs a GPU" in report_of(sees("''"), **VERTEX, **GPU, nodes=2)


def test_each_role_gets_a_node(report_of):
    code = "assert dtrain.world_size() == 3" + LOOP
    assert "3 of 7 ranks: it made" in report_of(code, nodes=5, pool=["parameter-server:replicas=2"])


@pytest.mark.parametrize(
    ("pieces", "steps"),
    [
        (["step 1 loss 0.5\nstep 2 loss 0.4\nstep 3 loss 0.3\n"], 3),
        (["\r 0%|  | 0/9 [00:00, 1it/s]", "\r11%|█ | 1/9 [00:01, 2it/s]", "\r22%|██| 2/9 [00:02, 2it/s]"], 3),
        (["batch 1\n", "batch 2\n"], 2),
        (["hello\n", "using 2 workers\n", "lr=0.1\n"], None),
        (["(0): Linear(in=1)\n(1): Linear(in=2)\n(2): Linear(in=3)\n"], None),
        (
            ["\rmodel.bin: 1% 9.1MB/s", "\rmodel.bin: 2% 9.2MB/s", "UserWarning: x\n", "UserWarning: x\n"],
            None,
        ),
    ],
)
def test_what_counts_as_a_step(pieces, steps):
    counter = StepCounter()
    for text in pieces:
        counter.add({"kind": "log", "rank": 0, "text": text})
    assert counter.made.get("rank 0") == steps


@pytest.mark.slow
def test_a_cluster_is_made_here_in_place_of_the_users_own(report_of):
    code = "from distributed import Client\nClient().submit(lambda: undefined).result()"
    with pytest.raises(Refused, match="NameError"):
        report_of(code, backend="dask", address="tcp://127.0.0.1:1", framework="dask")


@pytest.mark.slow
def test_ranks_meet_under_mpi(report_of, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    require("mpiexec", "pip install mpich")
    code = "from mpi4py import MPI\nassert MPI.COMM_WORLD.allreduce(1) == 2" + LOOP
    assert "2 of 4 ranks: it made 3 steps" in report_of(code, framework="mpi", procs=4)


@pytest.mark.slow
def test_in_a_kernel_it_names_the_cell_and_ends_with_an_interrupt_or_the_kernel(kernel, store, tmp_path):
    error = kernel.error_of("%%dtrain submit --rehearse --nodes 2\nx = 1\nx.nope")
    assert re.search(r"nothing was launched: rank . failed in cell 2, line \d: AttributeError", error)

    for end in (kernel.interrupt, kernel.kill):
        note = tmp_path / end.__name__
        output = kernel.start(
            "%%dtrain submit --rehearse\nimport os, signal, time\n"
            "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
            f"os.symlink(os.environ['TMPDIR'], {str(note)!r}); time.sleep(999)"
        )
        until(note.is_symlink)
        folder = note.readlink().parent
        assert rehearsing_in(folder)
        end()
        until(lambda folder=folder: not rehearsing_in(folder) and not folder.exists())
        if end == kernel.interrupt:
            kernel.read_until(lambda output=output: output.done)
            assert output.error == "KeyboardInterrupt: The rehearsal was stopped, and nothing was launched."
    assert store.ids() == []


@pytest.mark.slow
@pytest.mark.parametrize("line", ["%dtrain submit --rehearse idle.py", "submit('idle.py', rehearse=True)"])
def test_an_interrupt_ends_it_in_a_cell_that_awaits(kernel, store, tmp_path, line):
    write("idle.py", f"import os, time; os.mkdir({str(tmp_path / 'begun')!r}); time.sleep(999)")
    output = kernel.start(
        f"import asyncio\nfrom jupyter_dtrain import submit\nawait asyncio.sleep(0)\n{line}"
    )
    until((tmp_path / "begun").exists)
    kernel.interrupt()
    kernel.read_until(lambda: output.done)
    assert "The rehearsal was stopped" in output.error
    assert store.ids() == []
