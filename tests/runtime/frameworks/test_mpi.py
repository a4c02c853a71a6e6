"""Tests mpi4py under Debian's Open MPI and conda-forge's MPICH, and Horovod under the latter."""

import os
import re
import signal
import subprocess
import sys

import pytest

from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.protocol.events import EventReader
from jupyter_dtrain.runtime.protocol.launch import TOKEN_VARIABLE
from jupyter_dtrain.submission.frameworks import framework_of
from tests.support.horovod import horovod_python
from tests.support.hosts import Network
from tests.support.jobs import (
    agent_pid,
    events,
    failure_of,
    processes_of,
    require,
    submit,
    until,
    write,
)

pytestmark = pytest.mark.usefixtures("project")

WORLD = "from mpi4py import MPI\nworld = MPI.COMM_WORLD\n"
ON_LOOPBACK = {"OMPI_MCA_oob_tcp_if_include": "lo"}  # for an Open MPI that no job has set up


@pytest.fixture(params=["openmpi", "mpich"])
def python(request):
    if request.param == "mpich":
        return horovod_python()
    require("ompi_info", "apt-get install openmpi-bin")
    return sys.executable


def run(python, *lines, **flags):
    return submit(WORLD + "\n".join(lines), **{"nodes": 2, "python": python, "timeout": "100s", **flags})


def by_rank(logged):
    """What the launcher says is under None."""
    texts = {}
    for event in logged:
        texts[event["rank"]] = texts.get(event["rank"], "") + event["text"]
    return texts


def logs_by_rank(job):
    return by_rank(events(job, "log"))


@pytest.mark.parametrize(
    ("packages", "framework"),
    [
        ({"mpi4py"}, "mpi"),
        ({"horovod", "torch"}, "mpi"),
        ({"horovod", "tensorflow", "dask"}, "mpi"),
        ({"horovod", "ray"}, "ray"),
    ],
)
def test_inference(packages, framework):
    assert framework_of(packages, {"torch.distributed.barrier"}) == framework


@pytest.mark.parametrize("nodes", [1, 3])
def test_ranks_form_one_world_and_report_as_any_others(python, nodes, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("PMI_RANK", "7")  # as a kernel has that was itself started by a launcher
    job = run(
        python,
        "neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).allgather(world.rank)",
        "print(world.rank, dtrain.rank(), neighbours, os.environ['API_TOKEN'], file=sys.stderr)",
        "total = world.allreduce(world.rank + 1)",
        "folders = len(set(world.allgather(os.getcwd())))",
        "dtrain.log(1, total=total)",
        "open(f'from-{world.rank}', 'w').close()",
        nodes=nodes,
        procs=2,
        secret=["API_TOKEN"],
        pull=["total", "folders"],
    )
    job.wait()
    ranks = range(2 * nodes)
    total = sum(ranks) + len(ranks)
    assert job.result() == {"total": total, "folders": nodes}
    assert logs_by_rank(job) == {
        rank: f"{rank} {rank} {[rank // 2 * 2, rank // 2 * 2 + 1]} ***\n" for rank in ranks
    }
    assert {each["rank"]: each["values"] for each in events(job, "metrics")} == {
        rank: {"total": total} for rank in ranks
    }
    assert sorted(path.name for path in job.download("kept").iterdir()) == [f"from-{rank}" for rank in ranks]
    until(lambda: not processes_of(job))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 / 0", "rank 1 failed in train.py, line 5: ZeroDivisionError"),
        ("os.kill(os.getpid(), 11)", "rank 1 was killed by SIGSEGV"),
        ("world.Abort(3); time.sleep(2); print('went on')", "MPI ended the job|rank 1 exited with code"),
    ],
    ids=["exception", "crash", "abort"],
)
def test_one_ranks_end_is_the_jobs(python, fault, cause):
    job = run(python, "world.barrier()", f"if world.rank == 1: {fault}", "world.barrier()")
    assert re.search(cause, failure_of(job))
    assert "went on" not in job.logs()
    until(lambda: not processes_of(job))


def test_a_rank_that_leaves_without_finalising_is_no_success(python):
    job = run(python, "world.barrier()", "world.barrier() if world.rank else os._exit(0)")
    assert "rank 0 exited before the end of its code" in failure_of(job)


def test_a_kernel_that_has_initialised_mpi_lends_its_communicator_but_not_its_rank(start_kernel, monkeypatch):
    require("ompi_info", "apt-get install openmpi-bin")
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    kernel = start_kernel()
    kernel.run(f"{WORLD}rank = world.Get_rank()")
    kernel.run("%%dtrain submit --nodes 2 --pull ranks --wait\nranks = world.allgather(world.Get_rank())")
    assert kernel.value("ranks") == [0, 1]
    assert "the kernel's Get_rank" in kernel.attempt("%%dtrain submit --nodes 2\nworld.allgather(rank)").error


def test_a_cancel_gives_every_node_its_grace(python, monkeypatch):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "30")
    job = run(
        python,
        "import signal",
        "def save(*_): time.sleep(2 * world.rank); print('saved'); os._exit(0)",
        "signal.signal(signal.SIGTERM, save)",
        "print('up'); time.sleep(100)",
    )
    until(lambda: len(logs_by_rank(job)) == 2)
    job.cancel()
    until(lambda: job.state == "cancelled")
    assert logs_by_rank(job) == {0: "up\nsaved\n", 1: "up\nsaved\n"}
    until(lambda: not processes_of(job))


@pytest.mark.parametrize("node", [0, 1])
def test_ranks_die_with_their_agent(python, node):
    job = run(python, "print('up'); time.sleep(100)")
    until(lambda: len(logs_by_rank(job)) == 2)
    os.kill(agent_pid(job, node), signal.SIGKILL)
    assert f"node {node} was lost" in failure_of(job)
    until(lambda: not processes_of(job))


def test_a_missing_launcher_is_named_before_launch_or_else_by_the_node(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(Refused, match=r"MPI needs mpiexec, .*apt-get install openmpi-bin"):
        run(sys.executable)
    assert "MPI needs mpiexec" in failure_of(run(sys.executable, setup=["true"]))


def test_a_launcher_that_does_not_work_is_named():
    launcher = write("mpiexec", '#!/bin/sh\necho "$SAYS"; test "$1" = --version\n').absolute()
    launcher.chmod(0o700)
    with pytest.raises(Refused, match="neither Open MPI's nor MPICH's"):
        run(sys.executable, env={"DTRAIN_MPIEXEC": str(launcher), "SAYS": "Other MPI"})
    job = run(sys.executable, env={"DTRAIN_MPIEXEC": str(launcher), "SAYS": "HYDRA"})
    assert f"{launcher} exited with code 1" in failure_of(job)


def test_ranks_under_another_mpis_launcher_do_not_each_run_alone():
    require("ompi_info", "apt-get install openmpi-bin")
    hydra = os.path.join(os.path.dirname(horovod_python()), "mpiexec")
    job = run(sys.executable, nodes=1, procs=2, env={"DTRAIN_MPIEXEC": hydra, **ON_LOOPBACK})
    assert "mpi4py sees 1 of the job's 2 ranks" in failure_of(job)


@pytest.mark.slow
def test_nodes_on_separate_hosts(python, store, tmp_path):
    """A job that has run here is run again, by agents that are started as a cloud would start them."""
    job = run(
        python,
        "from array import array",
        "numbers = array('d', [world.rank + 1]) * 100_000",
        "world.Allreduce(MPI.IN_PLACE, numbers)",
        "print(numbers[-1], world.Split_type(MPI.COMM_TYPE_SHARED).allgather(os.uname().nodename))",
        procs=2,
    )
    job.wait()
    paths, agents = store.folder(job.id).paths, []
    # UCX knows a machine by its kernel, which these hosts share, so it would try shared memory.
    env = {**os.environ, TOKEN_VARIABLE: "token", "UCX_TLS": "tcp,self"}
    with Network() as network:
        hosts = [network.add_host(hidden=["/dev/shm"]) for _ in range(2)]
        for node, host in enumerate(hosts):
            named = ["unshare", "--uts", "sh", "-c", f'hostname host{node}; exec "$@"', "sh"]
            agent = [python, paths.bundle / "lib", "agent", f"--launch={paths.launch}", f"--node={node}"]
            places = [f"--out={tmp_path}/out", f"--folder={tmp_path}/{node}"]
            command = [*host.prefix, *named, *agent, *places, f"--leader={hosts[0].address}:7000"]
            agents.append(subprocess.Popen(command, env=env))
        codes = [agent.wait() for agent in agents]
    logs = by_rank(each for each in EventReader(tmp_path / "out").read() if each["kind"] == "log")
    assert logs == {rank: f"10.0 {[f'host{rank // 2}'] * 2}\n" for rank in range(4)}
    assert codes == [0, 0]


HOROVOD = """
import horovod.torch as hvd, torch
hvd.init()
model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.constant_(model.weight, hvd.rank())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=rate), model.named_parameters())
x, y = (torch.tensor(each[hvd.rank() :: hvd.size()]) for each in (inputs, targets))
for step in range(steps):
    assert step < fail_at or hvd.rank() == 0, "bad batch"
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x)[:, 0], y).backward()
    optimizer.step()
weights, places = model.weight[0].tolist(), hvd.allgather_object((hvd.local_rank(), hvd.cross_rank()))
"""


@pytest.mark.slow
def test_horovod_in_another_python_gives_the_weights_of_one_process(kernel):
    inputs, targets = [[1.0, 2.0], [3.0, -1.0], [0.5, 0.0], [-2.0, 1.0]], [1.0, 2.0, -1.0, 0.5]
    expected = [0.0, 0.0]
    for _ in range(5):
        errors = [x[0] * expected[0] + x[1] * expected[1] - y for x, y in zip(inputs, targets, strict=True)]
        slopes = [sum(2 * e * x[i] for e, x in zip(errors, inputs, strict=True)) / 4 for i in (0, 1)]
        expected = [weight - 0.05 * slope for weight, slope in zip(expected, slopes, strict=True)]

    kernel.run(f"inputs, targets, rate, steps, fail_at = {inputs}, {targets}, 0.05, 5, 5")
    cell = f"%%dtrain submit --nodes 2 --python {horovod_python()} --pull weights,places --wait{HOROVOD}"
    kernel.run(cell)
    assert kernel.value("weights") == pytest.approx(expected, abs=1e-6)
    assert kernel.value("places") == [(0, 0), (0, 1)]

    kernel.run("fail_at = 2")
    error = kernel.attempt(cell).error
    assert "rank 1 failed in cell" in error
    assert "AssertionError: bad batch" in error
