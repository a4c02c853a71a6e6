"""Runs the `codeflare` backend on a real kube-apiserver, with stand-in operators and real Ray nodes."""

import os

import pytest

from tests.harnesses import Harness
from tests.support.folders import paths_under
from tests.support.jobs import command

_SDK = ("jupyter_dtrain.backends.codeflare.client", "codeflare_sdk")


def words(flags):
    """Returns the flags as they are typed in a shell."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value is not None]


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    from tests.standins.kubernetes import Kubernetes

    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server.start()


@pytest.fixture
def team(kubernetes, project, preload):
    """Yields an empty namespace, in which clusters start at once and run no Ray."""
    from tests.standins.kubernetes import Tenancy

    preload(*_SDK)
    yield (tenancy := Tenancy(kubernetes))
    tenancy.clear()
    faults, kubernetes.operator.faults = kubernetes.operator.faults, []
    assert faults == []


@pytest.fixture(scope="session")
def shared_team(kubernetes):
    """Returns a namespace with the running cluster `shared`, in KubeRay's token mode."""
    from tests.standins.kubernetes import Tenancy

    tenancy = Tenancy(kubernetes, runs_ray=True)
    shape = ["--nodes=2", "--cpus=2", "--token-auth"]
    env = {**os.environ, "DTRAIN_HOME": str(kubernetes.folder / "home")}  # no test's store is there yet
    command("cluster", "up", "shared", *shape, *words(tenancy.flags), cwd=kubernetes.folder, env=env)
    return tenancy


@pytest.fixture
def on_codeflare(kubernetes, shared_team, preload):
    preload(*_SDK)

    def leftovers(job_id):
        jobs = kubernetes.operator.dashboard(shared_team.name, "shared").jobs()
        folder = kubernetes.operator.rays[shared_team.name, "shared"].folder
        return [*(each for each in jobs if job_id in str(each)), *paths_under(folder, f"*{job_id}*")]

    return Harness(
        {**shared_team.flags, "cluster": "shared"},
        lose_next_reply=lambda: setattr(kubernetes.gateways, "lose_reply_to", "/api/jobs/$"),
        leftovers=leftovers,
    )
