"""Each notebook's last cell runs as a job and then in the kernel, and the two answers must be equal."""

import re
from pathlib import Path

import pytest


def notebooks(file):
    """Reads a file of notebooks under `# ===` headings, with `# ---` between their cells."""
    text = (Path(__file__).parent / "notebooks" / file).read_text(encoding="utf-8")
    parts = re.split(r"^# === (.+)\n", text, flags=re.MULTILINE)[1:]
    return [
        pytest.param([cell.strip("\n") for cell in cells.split("# ---\n")], id=name.replace(" ", "_"))
        for name, cells in zip(parts[::2], parts[1::2], strict=True)
    ]


def compare(notebook, cells, *python):
    *earlier, body = cells
    notebook.run(*earlier)
    job = notebook.pack(body + "\nanswer = repr(answer)", pull=["answer"])
    answer = job.run(*python).answer()
    notebook.run(body)
    assert answer == notebook.value("repr(answer)")
    assert job.warnings == ()


@pytest.mark.parametrize("cells", notebooks("python.ipy"))
def test_plain_python(notebook, cells):
    compare(notebook, cells)


@pytest.mark.slow
@pytest.mark.parametrize("cells", notebooks("python.ipy"))
def test_plain_python_on_other_versions(notebook, cells, other_python):
    compare(notebook, cells, other_python)


@pytest.mark.parametrize("cells", notebooks("recent.ipy"))
def test_recent_python_and_numpy(notebook, cells):
    compare(notebook, cells)


@pytest.mark.slow
@pytest.mark.parametrize("cells", notebooks("libraries.ipy"))
def test_libraries(notebook, cells):
    compare(notebook, cells)


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("cells", notebooks("patches.ipy"))
def test_patches(open_notebook, cells, tracked):
    compare(open_notebook(tracked), cells)


@pytest.mark.slow
@pytest.mark.parametrize("cells", notebooks("registries.ipy"))
def test_state_that_lives_in_libraries(notebook, cells):
    compare(notebook, cells)
