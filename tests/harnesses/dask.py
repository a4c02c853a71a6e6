"""Runs one real Dask cluster with TLS for all tests: workers a and b on one host, and c on another."""

import os

import pytest

from tests.harnesses import Harness
from tests.standins.nvidia_smi import NvidiaSmi
from tests.support.dask import DaskCluster
from tests.support.folders import paths_under


@pytest.fixture(scope="session")
def dask_cluster(tmp_path_factory):
    """Yields the cluster. The stand-in for nvidia-smi gives worker a an A100, and worker b a T4."""
    folder = tmp_path_factory.mktemp("dask")
    NvidiaSmi(folder / "bin").install("A100", "T4")
    env = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "PIP_NO_INDEX": "1"}
    with DaskCluster(folder, env=env) as cluster:
        cluster.add_worker("a", env={"CUDA_VISIBLE_DEVICES": "0"}, threads=2)
        cluster.add_worker("b", env={"CUDA_VISIBLE_DEVICES": "1"}, threads=2)
        cluster.add_worker("c", env={"CUDA_VISIBLE_DEVICES": ""}, threads=2, host="127.0.0.2")
        yield cluster.wait()


@pytest.fixture(scope="session")
def dask_client(dask_cluster):
    """Yields a client of the cluster that belongs to no job."""
    with dask_cluster.client() as client:
        yield client


@pytest.fixture
def on_dask(dask_cluster, dask_client, project, preload):
    preload("distributed")

    def leftovers(job_id):
        files = [str(path) for path in paths_under(dask_cluster.folder, f"*{job_id}*")]
        tables = dask_client.run_on_scheduler(
            lambda dask_scheduler: [*dask_scheduler.plugins, *dask_scheduler.worker_plugins]
        )
        return [each for each in (*files, *tables) if job_id in each]

    def lose_next_reply():
        """Makes the scheduler drop the caller's connection as soon as it has the next job."""

        def arm(dask_scheduler):
            def add_plugin(*args, **options):
                del dask_scheduler.add_plugin
                dask_scheduler.add_plugin(*args, **options)
                for comm, operation in list(dask_scheduler._comms.items()):
                    if str(operation).startswith("dtrain-"):
                        comm.abort()

            dask_scheduler.add_plugin = add_plugin

        dask_client.run_on_scheduler(arm)

    return Harness(dask_cluster.flags, lose_next_reply, leftovers)
