import pytest

from tests.capture.harness import Notebook, find_python


@pytest.fixture
def open_notebook(project, tmp_path):
    opened = []

    def start(tracked=True):
        opened.append(Notebook(project, tmp_path / "jobs", tracked))
        return opened[-1]

    yield start
    for notebook in opened:
        notebook.close()


@pytest.fixture
def notebook(open_notebook):
    return open_notebook()


@pytest.fixture(scope="session", params=["3.9", "3.13"])
def other_python(request):
    """Returns the oldest Python that a node may have, or a recent one."""
    return find_python(request.param) or pytest.skip(
        f"needs Python {request.param}: pyenv install {request.param}"
    )
