"""What `%load_ext` adds to a kernel's start, and how much memory an agent takes under a flood of output."""

import contextlib
import sys
import time
from statistics import median

import psutil

from .common import kernel, report, scratch, seconds

FLOOD = "for i in range(1_000_000): print('line', i)\nprint('x' * 50_000_000)"


def load_time() -> bool:
    starts, loads = [], []
    for _ in range(7):
        began = time.perf_counter()
        with kernel() as run:
            run("pass")
            starts.append(time.perf_counter() - began)
            loads.append(seconds(lambda: run("%load_ext jupyter_dtrain")))
    start, load = median(starts), median(loads)
    figures = f"{load * 1000:.0f} ms = {load / start:.3f} × the kernel's start ({start:.2f} s)"
    return report("%load_ext", figures, "< 0.1 ×", load / start < 0.1)


def agent_memory() -> bool:
    with kernel() as run:
        run("%load_ext jupyter_dtrain")
        run(f"%%dtrain submit --procs 2 --as job\n{FLOOD}")
        job_id, agents, peak = run("print(job.id)").strip(), [], 0
        while not agents:
            commands = ((each, each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
            agents = [each for each, words in commands if "agent" in words and job_id in str(words)]
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                peak = max(peak, agents[0].memory_info().rss)
                time.sleep(0.002)
        run("job.wait()")
    return report("agent, resident", f"{peak / 1e6:.1f} MB at its peak", "< 40 MB", peak < 40e6)


if __name__ == "__main__":
    with scratch():
        sys.exit([load_time(), agent_memory()].count(False))
