"""The way back: a 1 GiB model that a job has changed, and one that it has not."""

import contextlib
import io
import statistics
import sys
import time
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import jupyter_dtrain as dtrain
from jupyter_dtrain.store.store import JobStore

from .capture import MODEL, peak_growth, within
from .common import report, scratch, seconds

CHANGE = "for parameter in {}.parameters(): parameter.data += 1"
# A virtual machine writes to memory that it has just freed ten times as fast as to any other.
WARM = "warm = torch.ones(2**29); del warm"


def way_back(shell, body):
    """Returns the seconds from the end of the job's code until the kernel has it all, and the bytes sent."""
    with contextlib.redirect_stderr(io.StringIO()):
        shell.run_cell(
            f"%%dtrain submit\n{body}\n{WARM}\nended = time.time()", store_history=True
        ).raise_error()
    took, job = time.time() - shell.user_ns["ended"], dtrain.get_job()
    sent = sum(file.stat().st_size for file in JobStore().folder(job.id).results.iterdir())
    job.delete()
    return took, sent


def write_and_read(arrays):
    with open("peer", "wb") as file:
        file.writelines(arrays)
    with open("peer", "rb") as file:
        for array in arrays:
            file.readinto(array)


def measure():
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    for cell in ("%load_ext jupyter_dtrain\nimport time", MODEL, "small = torch.nn.Linear(1, 1)"):
        shell.run_cell(cell, store_history=True).raise_error()
    arrays = [parameter.data.numpy() for parameter in shell.user_ns["value"].parameters()]
    size, first, rounds = sum(array.nbytes for array in arrays), float(arrays[1][0]), []
    for _ in range(5):
        shell.run_cell(WARM).raise_error()
        peer = seconds(lambda: write_and_read(arrays))
        Path("peer").unlink()
        rounds.append((peer, *(way_back(shell, CHANGE.format(name))[0] for name in ("value", "small"))))
    assert round(float(arrays[1][0]) - first) == 5
    peer, large, small = map(statistics.median, zip(*rounds, strict=True))
    beside = f"writing and reading it ({peer:.2f} s), beyond the {small:.2f} s in which any torch job ends"
    yield within("1 GiB model, changed", (large - small) / peer, 1.5, beside)
    growth = peak_growth(lambda: way_back(shell, CHANGE.format("value")))
    yield within("1 GiB model, kernel memory", growth / size, 0.1, "its size")
    sent = way_back(shell, "value(torch.ones(1024));")[1]
    yield report("1 GiB model, unchanged", f"{sent / 1000:.1f} kB sent back", "< 100 kB", sent < 100_000)


if __name__ == "__main__":
    with scratch():
        sys.exit(list(measure()).count(False))
