"""The server extension on a large store and a large log, against a small one of each."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from jupyter_dtrain.runtime.protocol.events import EventWriter
from jupyter_dtrain.store.store import JobStore
from tests.support.server import add_finished_job, jupyter_server

from .common import report, scratch, seconds

ROUNDS = 31
CHUNK = "step 123456: loss 0.123456, accuracy 0.987654, 1234.5 samples a second\n" * 900


def store_of(jobs: int) -> JobStore:
    store = JobStore(Path(f"{jobs}/store"))
    for number in range(jobs):
        add_finished_job(store, number)
    return store


def job_with_log(store: JobStore, size: int) -> str:
    folder = add_finished_job(store, 0)
    writer = EventWriter(folder.paths.out, 0)
    for _ in range(size // len(CHUNK) + 1):
        writer.write("log", rank=0, text=CHUNK)
    return folder.id


def compare(subject: str, large: Callable, small: Callable, baseline: str, target: float) -> bool:
    own, other = map(median, zip(*((seconds(large), seconds(small)) for _ in range(ROUNDS)), strict=True))
    figures = f"{own * 1000:.1f} ms = {own / other:.2f} × {baseline} ({other * 1000:.1f} ms)"
    return report(subject, figures, f"≤ {target} ×", own / other <= target)


def main() -> int:
    with scratch():
        many, few = store_of(10_000), store_of(100)
        long, short = (job_with_log(few, size) for size in (10**9, 10**6))
        os.sync()
        time.sleep(2)  # until then, the catalog does not trust the folder's time
        firsts = []
        for store in (many, many, few):
            with jupyter_server(os.getcwd(), store.home) as api:
                firsts.append(seconds(lambda: api.json("jobs")))
        print("A new server's first list, of 10,000 unknown jobs, of known ones, and of 100:", end="")
        print(*(f" {each:.3f} s" for each in firsts), sep=",")
        with jupyter_server(os.getcwd(), many.home) as large, jupyter_server(os.getcwd(), few.home) as small:
            return [
                compare(
                    "the first page of 10,000 jobs",
                    lambda: large.json("jobs"),
                    lambda: small.json("jobs"),
                    "of 100",
                    3,
                ),
                compare(
                    "the tail of a 1 GB log",
                    lambda: small.json(f"jobs/{long}/logs"),
                    lambda: small.json(f"jobs/{short}/logs"),
                    "of 1 MB",
                    2,
                ),
            ].count(False)


if __name__ == "__main__":
    sys.exit(main())
