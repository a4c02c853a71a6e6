"""Vertex's replicas form a Ray or Dask cluster, on the stand-in."""

import pytest

from tests.support.jobs import submit, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TASK = """
        import shapes

        def work():
            node = int(os.environ["DTRAIN_NODE"])
            print("working on", node)
            (dtrain.output_dir() / f"part-{node}").write_text("done")
            return shapes.area(node + 2)
"""
DRIVERS = {
    "ray": """
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
        ray.init()
        tasks = [ray.remote(scheduling_strategy=On(node["NodeID"], False))(work) for node in ray.nodes()]
        areas = sorted(ray.get([task.remote() for task in tasks]))
    """,
    "dask": """
        from dask.distributed import Client
        client = Client(f"{os.environ['SCHEDULER_IP']}:{os.environ['SCHEDULER_PORT']}")
        areas = sorted(client.run(work).values())
    """,
}


@pytest.mark.parametrize("engine", DRIVERS)
def test_tasks_run_on_every_replica(vertex, engine):
    write("shapes.py", "def area(side): return side * side")
    job = submit(TASK + DRIVERS[engine], nodes=2, procs=1, pull="areas", **vertex.flags)
    assert job.result("areas") == [4, 9]
    printed = sorted(line for line in job.logs().splitlines() if "working on" in line)
    assert printed == [f"[node {node}] working on {node}" for node in (0, 1)]
    assert sorted(job.artifacts()) == ["part-0", "part-1"]
