"""Runs whole notebooks under papermill, as `in.ipynb` and `out.ipynb` in the working folder."""

import subprocess
import sys
from pathlib import Path

import nbformat

from tests.support.kernel import SET_UP

EXAMPLES = Path(__file__).parents[2] / "example-notebooks"
PAPERMILL = [
    sys.executable,
    "-m",
    "papermill",
    "in.ipynb",
    "out.ipynb",
    "--kernel",
    "python3",
    "--language",
    "python",
]


def write_notebook(*cells):
    cells = [nbformat.v4.new_code_cell(cell) for cell in (SET_UP, *cells)]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "in.ipynb")


def papermill(*arguments):
    done = subprocess.run([*PAPERMILL, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    cells = nbformat.read("out.ipynb", as_version=4).cells
    return done.returncode, [output for cell in cells for output in cell.get("outputs", [])]
