"""Tests jobs whose nodes form a Dask cluster."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.frameworks.engines.tls_identity import write_identity
from tests.support.jobs import Gate, command, failure_of, processes_of, status, submit, until, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

EARLIER_CELL = """
import dataclasses, os, dask, joblib, shapes
from dask.distributed import Client, LocalCluster
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

os.environ["API_KEY"] = "hunter2" * 2
client = Client(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
scale = 10

@dataclasses.dataclass
class Reading:
    node: int
    value: int

def read(side):
    node = int(os.environ["DTRAIN_NODE"])
    for step in range(3):
        print("loss", step)
    print("the key is", os.environ["API_KEY"])
    dtrain.log(side=side)
    (dtrain.output_dir() / f"kept-{node}").write_text("kept")
    open(f"written-{node}", "w").close()
    open(os.path.join(os.environ["OCI__SYNC_DIR"], f"synced-{node}"), "w").close()
    return Reading(node, scale * shapes.area(side))

@dask.delayed
def where(_):
    return dask.distributed.get_worker().name
"""


def test_a_notebook_drives_two_nodes(kernel):
    write("shapes.py", "def area(side): return side * side")
    kernel.run(EARLIER_CELL)
    kernel.run("""
        %%dtrain submit --nodes 2 --procs 1 --secret API_KEY --pull readings,search,places,sizes --wait
        sizes = [len(client.nthreads())]
        readings = [client.submit(read, n + 2, workers=f"node-{n}-0").result() for n in range(2)]
        with Client(n_workers=5, processes=False) as plain, LocalCluster(n_workers=7) as cluster:
            sizes += [len(plain.nthreads()), len(Client(cluster).nthreads())]
        places = dask.compute(*map(where, range(4)))
        with joblib.parallel_backend("dask"):
            search = GridSearchCV(SVC(), {"C": [0.001, 1]}, cv=2, n_jobs=-1).fit(*load_iris(return_X_y=True))
        client.submit(dask.distributed.print, "said once").result()
        client.submit(print, "last words", end="").result()
        client.shutdown()
    """)
    assert kernel.value("readings == [Reading(0, 40), Reading(1, 90)]")
    assert kernel.value("type(search) is GridSearchCV and search.best_params_") == {"C": 1}
    assert kernel.value("sizes") == [2, 2, 2]
    assert set(kernel.value("places")) <= {"node-0-0", "node-1-0"}
    job = dtrain.get_job()
    tasks = [
        f"[node {node}] {text}"
        for node in (0, 1)
        for text in ("loss 0", "loss 1", "loss 2", "the key is ***")
    ]
    lines = job.logs().splitlines()
    assert sorted(line for line in lines if line in tasks) == tasks
    assert sum(line.endswith("] last words") for line in lines) == 1
    assert sum(line.endswith("] said once") for line in lines) == 1
    assert sum("ignores n_workers" in line for line in lines) == 2
    assert len(lines) == len(tasks) + 4, lines
    assert sorted(row["side"] for row in job.metrics()) == [2, 3]
    assert set(job.artifacts()) == {f"{kind}-{n}" for kind in ("kept", "written", "synced") for n in (0, 1)}
    assert (status(job)["framework"], status(job)["warnings"]) == ("dask", [])

    kernel.run("def check(side):\n    return shapes.area(side)")
    error = kernel.error_of("%%dtrain submit --wait --procs 1\nclient.submit(check, 'a').result()")
    assert "rank 0 failed in shapes.py, line 1: TypeError" in error
    assert ", line 2, in check" in error
    assert "distributed/" not in error
    assert dtrain.get_job().logs().count("TypeError") == 1

    kernel.run("future = client.submit(abs, 1); cluster = client.cluster")
    error = kernel.error_of("%%dtrain submit\nprint(future, cluster)")
    assert "`future` is a result held by a Dask cluster" in error
    assert "`cluster` is tied to a Dask cluster" in error
    assert "only under --framework dask" in kernel.error_of("%%dtrain submit --framework none\nprint(client)")


def answer_to(port, identity):
    """The first byte of the scheduler's greeting, if it admits us. We take its word for who it is."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if identity:
        context.load_cert_chain(identity)
    try:
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port), timeout=60)) as connection:
            return connection.recv(1)
    except (ssl.SSLError, ConnectionError):
        return b""


def test_only_the_job_is_admitted_and_a_dead_worker_ends_it(project, tmp_path):
    job = submit(
        f"""
        import json
        from distributed import Client
        pids = Client().run(lambda dask_worker: (dask_worker.name, os.getpid()))
        identity = os.environ["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"]
        print(json.dumps([int(os.environ["SCHEDULER_PORT"]), identity, dict(pids.values())]))
        {Gate(project).code}
        """,
        nodes=2,
        procs=1,
    )
    port, identity, pids = json.loads(until(lambda: job.logs(0)))
    assert answer_to(port, identity)
    assert not answer_to(port, None)
    assert not answer_to(port, write_identity(tmp_path / "other.pem", "another job's secret"))
    worker = psutil.Process(pids["node-1-0"])
    assert {each.laddr.ip for each in worker.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}

    os.kill(worker.pid, signal.SIGKILL)
    assert failure_of(job).startswith("node 1 failed: its Dask worker 0 was killed by SIGKILL")
    until(lambda: not processes_of(job))
    assert not Path(identity).parents[1].exists()


def test_nodes_get_their_key_as_a_secret_and_need_no_cryptography(store, tmp_path):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/cryptography.py").write_text("raise ImportError('this node lacks it')")
    job = submit(
        """
        from distributed import Client
        def variables():
            return [name for name in os.environ if name.startswith("DTRAIN_DASK")]
        assert not variables() and not any(Client().run(variables).values())
        print(open(os.environ["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"]).read().splitlines()[1][::-1])
        """,
        nodes=2,
        procs=1,
        env={"PYTHONPATH": str(tmp_path / "blocked")},
    )
    key = job.wait().logs(0).strip()[::-1].encode()
    assert len(key) == 64
    assert [path for path in filter(Path.is_file, store.home.rglob("*")) if key in path.read_bytes()] == []


def test_an_exported_script_that_makes_no_client(project):
    write(
        "count.py",
        """
        import dask.bag, os
        print(*sorted(set(dask.bag.range(8, 4).map(lambda _: os.environ["SCHEDULER_IP"]).compute())))
        print(dask.delayed(os.getpid)().compute() != os.getpid())
        """,
    )
    command("export", "exported", "count.py", "--nodes", "2", "--procs", "1")
    assert "cryptography==" in Path("exported/requirements.txt").read_text()
    assert "cryptography" in json.loads(Path("exported/launch.json").read_text())["packages"]["pins"]
    done = subprocess.run([sys.executable, "exported", "--no-install"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[rank 0] tls://127.0.0.1\n[rank 0] True\n"), done.stderr
