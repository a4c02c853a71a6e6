import pytest

from tests.capture.harness import Notebook
from tests.support.round_trip import Twins, with_magics


@pytest.fixture
def twins(tmp_path):
    pair = Twins(tmp_path)
    yield pair
    pair.close()


@pytest.fixture
def notebook(project, tmp_path):
    """Yields a notebook whose submits wait, as they do in a terminal."""
    opened = with_magics(Notebook(project, tmp_path / "jobs"))
    yield opened
    opened.close()
