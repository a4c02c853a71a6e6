"""A two-rank mpi4py all-reduce of 100 MB as a job, against the same script under bare mpirun."""

import subprocess
import sys
from pathlib import Path
from statistics import median

import jupyter_dtrain as dtrain

from .common import report, scratch

SCRIPT = """
import statistics, numpy as np
from mpi4py import MPI

world, given, summed, times = MPI.COMM_WORLD, np.ones(12_500_000), np.zeros(12_500_000), []
for _ in range(20):
    world.Barrier()
    start = MPI.Wtime()
    world.Allreduce(given, summed)
    times.append(MPI.Wtime() - start)
assert summed[-1] == 2
if world.rank == 0:
    print(given.nbytes / 1e6 / statistics.median(times))
"""
BARE = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable, "reduce.py"]


def main(rounds: int = 7) -> int:
    """Each run prints its megabytes a second. The two take turns, so that both meet the same load."""
    with scratch():
        Path("reduce.py").write_text(SCRIPT)
        pairs = [
            (float(dtrain.submit("reduce.py", procs=2).wait().logs(0)), float(subprocess.check_output(BARE)))
            for _ in range(rounds)
        ]
    ours, theirs = map(median, zip(*pairs, strict=True))
    figures = f"{ours:.0f} MB/s = {ours / theirs:.2f} × bare mpirun ({theirs:.0f} MB/s)"
    return not report("an MPI all-reduce of 100 MB", figures, "≥ 0.98 ×", ours / theirs >= 0.98)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
