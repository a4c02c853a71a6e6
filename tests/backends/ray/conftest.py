import pytest

from tests.support.jobs import submit


@pytest.fixture
def run(on_ray):
    return lambda code, **flags: submit(code, **{**on_ray.flags, **flags})


@pytest.fixture
def where(on_ray):
    return ["--backend", "ray", "--address", on_ray.flags["address"]]
