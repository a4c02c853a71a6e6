"""The cell as a driver of an existing cluster."""

import os
import re
import shutil
import signal

import pytest

from tests.support.jobs import events, failure_of, status, until, write
from tests.support.notebooks import EXAMPLES, papermill
from tests.support.wheels import build_wheel

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dask")]

CLIENT = "from distributed import Client; client = Client()\n"


@pytest.fixture
def traces(dask_client):
    """All that a job could leave changed in the cluster's processes, once earlier jobs have left them."""

    def look(dask_worker):
        import os
        import sys

        import joblib  # noqa: F401  # its import sets a variable, for whichever client

        server = dask_worker
        return {
            "tables": [*server.plugins, *getattr(server, "worker_plugins", ()), *server.handlers],
            "modules": [name for name, each in list(sys.modules.items()) if "dtrain-plugin" in repr(each)],
            "paths": [*sys.path, *map(repr, sys.meta_path)],
            "objects": [id(sys.stdout), id(sys.stderr), id(os.environ._data)],
            "variables": dict(os.environ),
            "files": sorted(name for name in os.listdir(server.local_directory) if "dtrain-job" not in name),
        }

    look.__module__ = "__main__"  # so that it is sent by value

    def traces():
        return {"scheduler": dask_client.run_on_scheduler(look), **dask_client.run(look)}

    until(lambda: "dtrain-" not in str([(each["tables"], each["files"]) for each in traces().values()]))
    return traces


def test_tasks_have_the_jobs_code_variables_and_card(run, traces, dask_cluster, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "swordfish-0123")
    write("shipped.py", "def double(x): return 2 * x")
    before = traces()
    job = run(
        """
        import dask, distributed, joblib, shipped

        class Box:
            def __init__(self, value): self.value = value

        def work(n):
            from shipped import double
            print("task", n, os.environ["COLOUR"], os.environ["HUB_TOKEN"])
            dtrain.log(step=n, loss=n / 2)
            (dtrain.output_dir() / f"part-{n}").write_text("part")
            open(os.environ["OCI__SYNC_DIR"] + "/who", "w").write(str(n))
            return Box(double(n))

        client = distributed.Client(f"{os.environ['SCHEDULER_IP']}:{os.environ['SCHEDULER_PORT']}")
        boxes = client.gather([client.submit(work, n, workers=name) for n, name in enumerate("abc")])
        assert all(isinstance(box, Box) for box in boxes)
        dask.delayed(distributed.print)("said once").compute()
        with joblib.parallel_config(backend="dask"):
            colours = joblib.Parallel()(joblib.delayed(os.getenv)("COLOUR") for _ in range(20))
        assert set(colours) == {"red"}
        answer = [box.value for box in boxes], client.submit(shipped.double, 21).result()
        address = client.scheduler.address
        client.shutdown()
        """,
        pull="answer,address",
        env="COLOUR=red",
        secret="HUB_TOKEN",
    )
    assert job.result() == {"answer": ([0, 2, 4], 42), "address": dask_cluster.address}
    assert sorted(job.logs(0).splitlines()) == ["said once", *(f"task {n} red ***" for n in range(3))]
    assert sorted((row["step"], row["loss"]) for row in job.metrics()) == [(0, 0), (1, 0.5), (2, 1)]
    assert job.artifacts() == ["part-0", "part-1", "part-2", "who", "who.worker1", "who.worker2"]
    until(lambda: traces() == before)  # its controller ends after its last status


def test_a_job_is_refused_while_one_of_format_1_has_its_own_library_there(run, dask_client):
    hooks = "type('House', (), dict(find_spec=lambda *_: None, dtrain_tenants=[old]))()"
    old = "type('Tenant', (), dict(job_id='earlier', modules={'jupyter_dtrain': ''}))"
    dask_client.run_on_scheduler(exec, f"import sys; old = {old}; sys.meta_path.append({hooks})", {})
    try:
        error = failure_of(run(CLIENT))
    finally:
        code = "import sys; sys.meta_path[:] = [x for x in sys.meta_path if type(x).__name__ != 'House']"
        dask_client.run_on_scheduler(exec, code, {})
    assert "Job earlier is using another version of the module jupyter_dtrain" in error


def test_other_clients_are_kept_apart_and_a_killed_driver_leaves_no_trace(run, traces, dask_client):
    write("shipped.py", "VERSION = 1")
    before = traces()
    waits = "print(client.submit(lambda: shipped.VERSION).result()); time.sleep(600)"
    job = run(f"import shipped\n{CLIENT}{waits}", env="COLOUR=red")
    until(lambda: job.logs(0).endswith("\n"))
    assert job.logs(0) == "1\n"
    theirs = "print('theirs'), __import__('distributed').print('theirs'), __import__('os').getenv('COLOUR')"
    assert dask_client.submit(eval, theirs, {}).result() == (None, None, None)

    write("shipped.py", "VERSION = 2")
    clash = failure_of(run(f"import shipped\n{CLIENT}"))
    assert f"Job {job.id} is using another version of the module shipped" in clash

    os.kill(next(each["pid"] for each in events(job, "rank") if "pid" in each), signal.SIGKILL)
    failure_of(job)
    assert "theirs" not in job.logs()
    until(lambda: traces() == before)
    later = run(f"import shipped\n{CLIENT}print(client.submit(lambda: shipped.VERSION).result())")
    assert later.wait().logs(0) == "2\n"


def test_a_stock_worker_that_joins_later_serves_the_job(run, dask_cluster, dask_client, project):
    """It is Dask's own command, with a nanny, and has imported nothing of ours."""
    write(
        "shipped.py",
        """
        def greet():
            import jupyter_dtrain as dtrain
            dtrain.log(loss=1)
            print("hello from", "the job's copy" if "dtrain-plugin" in dtrain.__file__ else "elsewhere")
        """,
    )
    job = run(
        f"import shipped\n{CLIENT}print('up'); client.submit(shipped.greet, workers='127.0.0.3').result()"
    )
    until(job.logs)
    try:
        dask_cluster.add_worker("late", host="127.0.0.3", stock=True)
        assert job.wait().logs(0) == "up\nhello from the job's copy\n"
        assert [row["loss"] for row in job.metrics()] == [1]
        ours = "[name for name in __import__('sys').modules if 'dtrain' in name or name == 'shipped']"
        assert dask_client.submit(eval, ours, {}, workers="late").result() == []
    finally:
        dask_cluster.kill("late")
        until(lambda: len(dask_client.nthreads()) == 3)


def test_a_package_that_the_workers_lack_is_reported(run, project):
    wheel = build_wheel(project, "tiny", "1.0")
    job = run(f"{CLIENT}client.submit(lambda: __import__('tiny')).result()", pip=str(wheel))
    assert "No module named 'tiny'" in failure_of(job)
    assert "has no tiny, where the job has 1.0" in " ".join(status(job)["warnings"])


@pytest.mark.example
def test_the_example(on_dask):
    address = on_dask.flags.pop("address")
    write(
        "dtrain.toml",
        "[defaults]\n" + "".join(f'{key} = "{value}"\n' for key, value in on_dask.flags.items()),
    )
    shutil.copy(EXAMPLES / "06-dask-grid-search.ipynb", "in.ipynb")
    code, outputs = papermill("-p", "address", address, "-p", "size", "small")
    assert code == 0, outputs[-1]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "on 3 workers" in printed
    assert float(re.search(r"held-out digits: ([\d.]+)%", printed)[1]) >= 95
