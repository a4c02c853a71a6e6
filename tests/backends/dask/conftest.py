import pytest

from tests.support.jobs import submit


@pytest.fixture
def run(on_dask):
    return lambda code, **flags: submit(code, **{**on_dask.flags, **flags})
