"""Tests each framework with a real collective."""

import json

import pytest

import jupyter_dtrain as dtrain
from tests.support.jobs import failure_of, status, submit, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def test_torch_on_two_nodes_of_two_procs():
    job = submit(
        """
        import torch, torch.distributed as dist
        dist.init_process_group()
        names = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE".split()
        mine = torch.tensor([int(os.environ[name]) for name in names] + [dtrain.rank(), dtrain.local_rank()])
        everyone = [torch.zeros_like(mine) for _ in range(dtrain.world_size())]
        dist.all_gather(everyone, mine)
        ranks, device = [each.tolist() for each in everyone], str(dtrain.device())
        """,
        nodes=2,
        procs=2,
        accelerator="none",
        pull="ranks,device",
    )
    assert job.result() == {
        "ranks": [[r, r % 2, r // 2, 4, 2, r, r % 2] for r in range(4)],
        "device": "cpu",
    }
    assert status(job)["framework"] == "torch"


def test_the_cause_is_reported_and_not_its_peers_broken_connections():
    job = submit(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dtrain.rank() == 2:
            {}["missing"]
        dist.all_reduce(torch.ones(1))
        """,
        procs=3,
    )
    error = failure_of(job)
    assert error.startswith("rank 2 failed in train.py, line 6: KeyError: 'missing'")
    assert error.count("Traceback") == 1
    assert [rank["state"] for rank in status(job)["ranks"]] == ["stopped", "stopped", "failed"]


def test_a_rank_that_skips_a_collective_is_pointed_out():
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dtrain.rank() == 1:
            dist.all_reduce(torch.ones(1))
        """
    assert "Rank 0 had already finished." in failure_of(submit(code, procs=2))


def test_code_that_spawns_its_own_ranks_gets_one_process_a_node():
    job = submit(
        """
        import torch, torch.distributed as dist, torch.multiprocessing as mp
        def work(rank):
            torch._C._get_accelerator = lambda *_: torch.device("cuda")  # as on a machine with a GPU
            assert str(dist.BackendConfig("undefined")) == "cpu:gloo,cuda:nccl"
            dist.init_process_group("gloo", rank=rank, world_size=2)
            total = torch.tensor([rank + 1])
            dist.all_reduce(total)
            print(f"rank {dtrain.rank()} of {dtrain.world_size()} has {total.item()}")  # they share a pipe
            dist.destroy_process_group()  # or Gloo's threads may abort the process as it exits
        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)
        """,
        procs=2,
    ).wait()
    assert status(job)["shape"] == "1 node × 1 proc"
    assert all(job.logs().count(f"rank {rank} of 2 has 3") == 1 for rank in (0, 1))


def test_loading_torch_early_changes_nothing_that_the_code_can_see():
    late = write(
        "late.py", "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch\nn = torch.get_num_threads()"
    )
    assert dtrain.submit(late, env={"OMP_NUM_THREADS": 2}, pull="n").result("n") == 1
    code = """
        import gc, torch
        log = open("left-open.txt", "w")
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None)  # so torch holds these globals
        print(gc.get_freeze_count() > 0, gc.isenabled(), file=log)
        """
    job = dtrain.submit(write("early.py", code)).wait()
    assert (job.download("got") / "left-open.txt").read_text() == "True True\n"


def test_tensorflow():
    job = submit(
        """
        import tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        mine = strategy.run(lambda: tf.constant(dtrain.rank() + 1.0))
        total, config = float(strategy.reduce("SUM", mine, axis=None)), os.environ["TF_CONFIG"]
        """,
        nodes=2,
        pull="total,config",
    )
    assert job.result("total") == 3
    config = json.loads(job.result("config"))
    assert (config["task"], list(config["cluster"])) == ({"type": "chief", "index": 0}, ["chief", "worker"])


def test_jax_is_initialised_and_may_be_initialised_again():
    job = submit(
        """
        import jax, jax.numpy as jnp
        from jax.experimental import multihost_utils
        jax.distributed.initialize()
        gathered = multihost_utils.process_allgather(jnp.array(jax.process_index() + 1)).tolist()
        """,
        procs=2,
        pull="gathered",
    )
    assert job.result("gathered") == [1, 2]


@pytest.mark.gpu
def test_nccl_and_gpu_tensors():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    job = submit(
        """
        import torch, torch.distributed as dist
        total = torch.ones(1, device=dtrain.device())
        dist.init_process_group("nccl")
        dist.all_reduce(total)
        """,
        pull="total",
    )
    assert job.result("total").is_cuda
    assert job.result("total").item() == torch.cuda.device_count()
