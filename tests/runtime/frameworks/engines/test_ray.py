"""Tests jobs whose nodes form a Ray cluster. Each start is costly, so each job checks many things."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import Gate, agent_pid, failure_of, processes_of, status, submit, until, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.usefixtures("project")]

EARLIER_CELL = """
import dataclasses, os, ray, shapes
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

os.environ["API_KEY"] = "hunter2" * 2
scale = 10

@dataclasses.dataclass
class Reading:
    node: int
    value: int

@ray.remote(num_cpus=0.5)
def read(side):
    node = int(os.environ["DTRAIN_NODE"])
    for step in range(3):
        print("loss", step)
    print("the keys are", os.environ["API_KEY"], os.environ["RAY_AUTH_TOKEN"])
    dtrain.log(side=side)
    (dtrain.output_dir() / f"kept-{node}").write_text("kept")
    open(f"written-{node}", "w").close()
    return Reading(node, scale * shapes.area(side))

class Counter:
    def __init__(self):
        self.total = 0

@ray.remote
class Adder(Counter):
    def __init__(self, start):
        super().__init__()
        self.total += start

    @ray.method(num_returns=2)
    def add(self, side):
        print("last words", end="")
        return self.total, self.total + shapes.area(side)

def on_each_node():
    return [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
"""


def test_a_notebook_drives_two_nodes(kernel):
    write("shapes.py", "def area(side): return side * side")
    kernel.run(EARLIER_CELL)
    kernel.run("""
        %%dtrain submit --nodes 2 --procs 1 --secret API_KEY --pull readings,totals,cpus --wait
        ray.init(num_cpus=8, include_dashboard=False)
        cpus = ray.cluster_resources()["CPU"]
        readings = ray.get([read.options(scheduling_strategy=each).remote(3) for each in on_each_node()])
        adder = Adder.remote(1)
        totals = ray.get(adder.add.remote(2))
    """)
    assert kernel.value("sorted(readings, key=repr) == [Reading(0, 90), Reading(1, 90)]")
    assert kernel.value("(totals, cpus, ray.is_initialized())") == ([1, 5], 2, False)
    job = dtrain.get_job()
    lines = job.logs().splitlines()
    texts = ("loss 0", "loss 1", "loss 2", "the keys are *** ***")
    of_tasks = sorted(line for line in lines if line.startswith("[node") and "last words" not in line)
    assert of_tasks == [f"[node {node}] {text}" for node in (0, 1) for text in texts]
    assert sum(line.endswith("] last words") for line in lines) == 1
    assert "ignores include_dashboard, num_cpus" in job.logs(0)
    assert [row["side"] for row in job.metrics()] == [3, 3]
    assert set(job.artifacts()) == {f"{kind}-{node}" for kind in ("kept", "written") for node in (0, 1)}
    assert (status(job)["framework"], status(job)["warnings"]) == ("ray", [])

    error = kernel.error_of("%%dtrain submit --wait\nadder = Adder.remote(1)\nray.get(adder.add.remote('a'))")
    assert "rank 0 failed in shapes.py, line 1: TypeError: can't multiply" in error
    traceback = dtrain.get_job().error.partition("Traceback")[2]
    assert [line.split(",")[0].strip() for line in traceback.splitlines() if ", line " in line] == [
        "Cell 6",
        "Cell 2",
        "shapes.py",
    ]
    assert dtrain.get_job().logs().count("TypeError") == 1

    kernel.run("stored = ray.ObjectRef.from_random()")
    assert "`stored` is a reference into a Ray cluster" in kernel.error_of("%%dtrain submit\nray.get(stored)")


def test_ray_train_and_ray_data(tmp_path):
    job = submit(
        f"""
        import ray, ray.train.torch, torch

        def train():
            model = ray.train.torch.prepare_model(torch.nn.Linear(1, 1))
            seen = torch.zeros(2)
            for batch in ray.train.get_dataset_shard("train").iter_torch_batches(dtypes=torch.float32):
                model(batch["double"][:, None]).sum().backward()
                seen[0] += batch["double"].sum()
            seen[1] = int(os.environ["DTRAIN_NODE"])
            torch.distributed.all_reduce(seen)
            print("seen", seen.tolist(), "on", dtrain.device())

        ray.init(address="auto")
        data = ray.data.range(8, override_num_blocks=2).map(lambda row: {{"double": 2 * row["id"]}})
        ray.train.torch.TorchTrainer(
            train,
            datasets={{"train": data.materialize()}},
            scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
            run_config=ray.train.RunConfig(storage_path={str(tmp_path / "runs")!r}),
        ).fit()
        """,
        nodes=2,
        procs=2,
    )
    job.wait()
    seen = sorted(line for line in job.logs().splitlines() if "] seen" in line)
    assert seen == [f"[node {node}] seen [56.0, 1.0] on cpu" for node in (0, 1)]
    assert "Traceback" not in job.logs()
    assert (status(job)["framework"], status(job)["warnings"]) == ("ray", [])


def test_only_the_job_is_admitted_and_a_dead_raylet_ends_it(project):
    job = submit(
        f"""
        import json
        print(json.dumps([os.environ["RAY_ADDRESS"], os.path.dirname(os.environ["DTRAIN_CHANNEL"])]))
        {Gate(project).code}
        """,
        framework="ray",
        nodes=2,
        procs=1,
    )
    address, scratch = json.loads(until(lambda: job.logs(0), timeout=400))
    processes = {node: psutil.Process(agent_pid(job, node)).children(recursive=True) for node in (0, 1)}
    assert not [each for each in processes[0] if "dashboard.py" in " ".join(each.cmdline())]
    ask = f"import ray; ray._raylet.GcsClient(address={address!r}).get_all_node_info()"
    stranger = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong", "RAY_py_gcs_connect_timeout_s": "5"}
    refused = subprocess.run(
        [sys.executable, "-c", ask], env=os.environ | stranger, capture_output=True, text=True
    )
    assert refused.returncode
    assert "authentication" in refused.stderr.lower()

    next(each for each in processes[1] if each.name() == "raylet").kill()
    assert failure_of(job).startswith("node 1 failed: its Ray node")
    assert "Ray's raylet ended with code -9" in job.logs()
    until(lambda: not processes_of(job))
    assert not psutil.wait_procs([*processes[0], *processes[1]], timeout=60)[1]
    assert not Path(scratch).exists()
