"""How soon a Vertex cell returns, and how often 20 running jobs read the logs. On the tests' stand-in."""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from tests.standins.vertex import Vertex

from .common import kernel, report, scratch, seconds

WATCHED = 90  # seconds


def return_time(submit: str) -> bool:
    timed = (
        "import time; t = time.perf_counter(); import google.cloud.aiplatform; print(time.perf_counter() - t)"
    )
    imports, cells = [], []
    for _ in range(5):
        imports.append(float(subprocess.check_output([sys.executable, "-c", timed])))
        with kernel() as fresh:
            fresh("%load_ext jupyter_dtrain\nimport numpy as np\ndata = np.arange(1000)")
            cells.append(seconds(lambda: fresh(f"{submit}\nprint(data.sum())")))
            fresh("%dtrain wait")
    cell, imported = median(cells), median(imports)
    figures = f"{cell:.2f} s = {cell / imported:.2f} × importing the SDK ({imported:.2f} s)"
    return report("a kernel's first Vertex cell", figures, "≤ 0.5 ×", cell / imported <= 0.5)


def log_reads(run, submit: str, vertex: Vertex) -> bool:
    for _ in range(20):
        run(f"{submit} --new\nimport time\nwhile True: print('loss=1'); time.sleep(1)")
    run("while sum(job.state == 'running' for job in dtrain.list_jobs()) < 20: time.sleep(1)")
    time.sleep(WATCHED)
    calls = list(vertex.log_calls)
    run("%dtrain cancel {[job for job in dtrain.list_jobs() if job.state == 'running']}")
    busiest = max((sum(start <= each < start + 60 for each in calls) for start in calls), default=0)
    return report("20 jobs' log reads", f"{busiest} in their busiest minute", "≤ 60", busiest <= 60)


def main() -> int:
    logging.disable()  # the storage emulator logs each object that is not there yet
    with scratch(), Vertex(Path("..", "vertex")) as vertex:
        os.environ.update(STORAGE_EMULATOR_HOST=vertex.storage_endpoint, NO_GCE_CHECK="true")
        where = f"--project {vertex.project} --endpoint {vertex.endpoint} --staging gs://{vertex.bucket}"
        submit = f"%%dtrain submit --backend vertex {where}"
        with kernel() as run:
            run("%load_ext jupyter_dtrain\nimport time, jupyter_dtrain as dtrain")
            return [return_time(submit), log_reads(run, submit, vertex)].count(False)


if __name__ == "__main__":
    sys.exit(main())
