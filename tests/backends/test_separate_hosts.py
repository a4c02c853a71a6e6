"""The user, the head and two workers, each in a network namespace of its own, with no folder in common."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from jupyter_dtrain.runtime.frameworks.engines.engine_process import JOBS_API, DaskProcess, RayNode
from jupyter_dtrain.runtime.frameworks.engines.tls_identity import write_identity
from tests.support.hosts import Host, Network
from tests.support.jobs import COMMAND, until, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ALL_REDUCE = """
import os, sys, psutil, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([int(open("numbers/first").read()) + dist.get_rank()])
dist.all_reduce(total)
sees = os.path.exists(os.environ["PROJECT"])
# In one piece, since the other rank's line could come between those of a `print`.
sys.stdout.write(f"total {total.item()} sees the user's folder: {sees}\\n")
open(psutil.net_if_addrs()["eth0"][0].address, "w").close()
"""
WHERE_TASKS_RUN = {
    "dask": """
from distributed import Client
print("hosts", *sorted(set(Client().run(address).values())))
""",
    "ray": """
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init()
tasks = [ray.remote(scheduling_strategy=On(node["NodeID"], False))(address).remote() for node in ray.nodes()]
print("hosts", *sorted(ray.get(tasks)))
""",
}
ADDRESS = 'import psutil\ndef address(): return psutil.net_if_addrs()["eth0"][0].address\n'
# Ray then misses a silent machine after 20 s, and not after more than a minute.
QUICK_HEALTH_CHECKS = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}


@dataclass
class Lab:
    user: Host
    workers: list
    where: list

    def dtrain(self, *words):
        command = [*self.user.prefix, "env", f"--chdir={os.getcwd()}", *COMMAND, *words]
        return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def submit(self, code, *words):
        script = write("train.py", code)
        done = self.dtrain("submit", script, "--nodes=2", *self.where, *words)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def start_ray(folder, head, workers, start):
    sizes = {"gpus": 0, "object_store_memory": 200_000_000}
    dashboard = {"is_head": True, "dashboard_port": 8265, "dashboard_modules": JOBS_API}
    for host in (head, *workers):
        traits = {"cpus": 0, **dashboard} if host is head else {"cpus": 1}
        node = RayNode(folder, host.address, head.address, 6379, **sizes, **traits)
        start(host, node, node.environment("cluster-token") | QUICK_HEALTH_CHECKS)
    return ["--backend=ray", f"--address=http://{head.address}:8265", "--token=cluster-token", "--spare-head"]


def start_dask(folder, head, workers, start):
    mine = write_identity(Path("identity.pem").absolute(), "secret")
    for host in (head, *workers):
        with open(mine) as identity:
            subprocess.run(
                [*host.prefix, "sh", "-c", f"cat > {folder}/identity.pem"], stdin=identity, check=True
            )
        traits = {"is_scheduler": True} if host is head else {"threads": 1}
        member = DaskProcess(
            folder, host.address, head.address, 8786, identity=f"{folder}/identity.pem", **traits
        )
        start(host, member, member.environment())
    return [
        "--backend=dask",
        f"--address=tls://{head.address}:8786",
        *(f"--{key}={mine}" for key in ("ca", "cert", "key")),
    ]


@pytest.fixture
def lab(backend_name, project, tmp_path, tmp_path_factory, index):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Network() as network:
        user = network.add_host()
        hidden = ["/tmp", "/dev/shm", tmp_path_factory.getbasetemp(), folder]
        head, *workers = (network.add_host(hidden) for _ in range(3))
        started = []

        def start(host, member, env):
            own = {"HOME": folder, "DTRAIN_SCRATCH": folder, "DTRAIN_CACHE": f"{folder}/cache"}
            with open(tmp_path / host.address, "w") as log:
                command = [*host.prefix, *member.command(sys.executable)]
                process = subprocess.Popen(command, env={**os.environ, **env, **own}, stdout=log, stderr=log)
            started.append((host, member, process))

        where = {"ray": start_ray, "dask": start_dask}[backend_name](folder, head, workers, start)
        for host, member, process in started:
            script = f"until [ -e {member.ready} ]; do sleep 0.2; done"
            with subprocess.Popen([*host.prefix, "sh", "-c", script]) as waiting:
                until(lambda: waiting.poll() is not None or process.poll(), timeout=300)  # noqa: B023
                assert process.poll() is None, (host.switch_off(), (tmp_path / host.address).read_text())
        yield Lab(user, workers, where)


@pytest.mark.parametrize(("backend_name", "other_engine"), [("ray", "dask"), ("dask", "ray")])
def test_nothing_rests_on_localhost_or_a_common_disk(lab, other_engine, project):
    addresses = [worker.address for worker in lab.workers]

    write("numbers/first", "20")
    log = lab.submit(ALL_REDUCE, "--data=numbers=numbers", f"--env=PROJECT={project}")
    for rank in (0, 1):
        assert f"[rank {rank}] total 41 sees the user's folder: False\n" in log
    lab.dtrain("download", "last", "--to=got")
    assert sorted(os.listdir("got")) == addresses

    assert f"hosts {' '.join(addresses)}\n" in lab.submit(ADDRESS + WHERE_TASKS_RUN[other_engine])

    job = lab.submit("import time; print('up'); time.sleep(600)", "--detach").strip()
    until(lambda: lab.dtrain("logs", job).stdout.count("up") == 2)
    lab.workers[1].switch_off()
    assert lab.dtrain("wait", job).returncode == 1
    error = json.loads(lab.dtrain("status", job, "--json").stdout)["error"]
    assert "was lost" in error
    assert addresses[1] in error
