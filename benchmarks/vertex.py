"""How soon a Vertex cell returns, and how often 20 running jobs read the logs. On the tests' stand-in."""

import logging
import os
import sys
import time
from pathlib import Path

from tests.standins.vertex import Vertex

from .clouds import first_cell
from .common import kernel, report, scratch

WATCHED = 90  # seconds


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
            return [
                first_cell("Vertex", "google.cloud.aiplatform", submit),
                log_reads(run, submit, vertex),
            ].count(False)


if __name__ == "__main__":
    sys.exit(main())
