"""A two-rank mpi4py all-reduce of 100 MB as a job, against the same script under bare mpirun.

Runs differ by far more than the target allows. So bare mpirun is also compared with itself, and each ratio
has a confidence interval. Our processes poll often in a job's first seconds, so a job is also measured later.
"""

import math
import random
import subprocess
import sys
from pathlib import Path
from statistics import mean, median, stdev

import jupyter_dtrain as dtrain

from .common import report, scratch

# Prints megabytes a second, and the share of the time for which a rank was waiting for a core.
SCRIPT = """
import statistics, numpy as np
from mpi4py import MPI

def seconds_waited():
    with open("/proc/self/schedstat") as file:
        return int(file.read().split()[1]) / 1e9

world, given, summed, times = MPI.COMM_WORLD, np.ones(12_500_000), np.zeros(12_500_000), []
world.Allreduce(given, summed)
waited = seconds_waited()
for _ in range(20):
    world.Barrier()
    start = MPI.Wtime()
    world.Allreduce(given, summed)
    times.append(MPI.Wtime() - start)
waited = world.reduce(seconds_waited() - waited)
assert summed[-1] == 2
if world.rank == 0:
    print(given.nbytes / 1e6 / statistics.median(times), waited / sum(times))
"""
BARE = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable, "reduce.py"]
RUNS = {
    "job": lambda: dtrain.submit("reduce.py", procs=2).wait().logs(0),
    "later": lambda: dtrain.submit("later.py", procs=2).wait().logs(0),
    "bare": lambda: subprocess.check_output(BARE),
    "control": lambda: subprocess.check_output(BARE),
}


def ratio(rates: list[float], peers: list[float]) -> tuple[float, float, float]:
    """Returns the geometric mean of the rounds' ratios, and the ends of its 95% confidence interval."""
    logs = [math.log(rate / peer) for rate, peer in zip(rates, peers, strict=True)]
    error = 2 * stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean(logs)), math.exp(mean(logs) - error), math.exp(mean(logs) + error)


def main(rounds: int = 20) -> int:
    rates: dict[str, list[float]] = {name: [] for name in RUNS}
    waits: dict[str, list[float]] = {name: [] for name in RUNS}
    with scratch():
        Path("reduce.py").write_text(SCRIPT)
        Path("later.py").write_text(f"import time; time.sleep(12){SCRIPT}")
        for _ in range(rounds):
            for name in random.sample(list(RUNS), len(RUNS)):
                rate, wait = map(float, RUNS[name]().split())
                rates[name].append(rate)
                waits[name].append(wait)

    def figures(name: str) -> str:
        against_bare = "{:.2f} × bare mpirun ({:.2f} to {:.2f})".format(*ratio(rates[name], rates["bare"]))
        waiting = f"waiting for a core {median(waits[name]):.1%} of the time"
        return f"{median(rates[name]):.0f} MB/s = {against_bare}, {waiting}"

    report("bare mpirun, as a control", figures("control"))
    report("a job, 12 s after its start", figures("later"))
    met = ratio(rates["job"], rates["bare"])[0] >= 0.98
    return not report("an MPI all-reduce of 100 MB", figures("job"), "≥ 0.98 ×", met)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
