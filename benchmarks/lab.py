"""The job view in a real JupyterLab: from print to screen, and a flood of lines beside the idle page.

It needs Node and Chromium, as the tests do. Usage: python -m benchmarks.lab
"""

import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import jupyter_dtrain as dtrain
from tests.browser import chromium
from tests.lab.lab import Lab
from tests.lab.server import Server

from .common import report

SECONDS = 8
FLOOD = 50_000  # lines a second

PRINTER = """
import itertools, sys, time
rate, start = int(sys.argv[1]), time.time()
for number in itertools.count():
    if number % max(1, rate // 100) == 0:
        time.sleep(max(0, start + number / rate - time.time()))
    print(f"batch {number} printed at {time.time():.3f}")
"""
# Each frame notes how long it took, and the age of the last line whenever that is a new one.
WATCHER = """async seconds => {
    const frames = [], lines = [];
    for (let last = await new Promise(requestAnimationFrame), end = last + seconds * 1000; last < end; ) {
        const now = await new Promise(requestAnimationFrame);
        frames.push(now - last);
        last = now;
        const rows = [...document.querySelectorAll('.dtrain-log-row')].slice(-2);
        const found = rows.map(row => /batch (\\d+) printed at (\\d+\\.\\d{3})/.exec(row.textContent));
        const [, number, time] = found.findLast(Boolean)?.map(Number) ?? [];
        if (time && number !== lines.at(-1)?.number) lines.push({ number, time, seen: Date.now() / 1000 });
    }
    return { frames, lines };
}"""


class Watch:
    """What the page did while a job printed so many lines a second."""

    def __init__(self, lab: Lab, rate: int) -> None:
        job = dtrain.submit("printer.py", str(rate))
        try:
            lab.command("dtrain:open-job", id=job.id)
            lab.page.wait_for_selector(".dtrain-log-row")
            lab.page.wait_for_timeout(1000)
            seen = lab.page.evaluate(WATCHER, SECONDS)
            lab.command("application:close")
        finally:
            job.cancel()
        self.frames, lines = seen["frames"], seen["lines"]
        # Of the lines that came on screen together, the oldest was printed just after the one seen before.
        self.waits = [line["seen"] - before["time"] - 1 / rate for before, line in pairwise(lines[1:])]
        self.rate = (lines[-1]["number"] - lines[0]["number"]) / (lines[-1]["time"] - lines[0]["time"])

    @property
    def slow_frame(self) -> float:
        return quantiles(self.frames, n=20)[-1]

    def report_waits(self, subject: str) -> bool:
        figures = f"{median(self.waits):.2f} s, and {max(self.waits):.2f} s at worst"
        return report(subject, figures, "≤ 1 s", max(self.waits) <= 1)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        server = Server(Path(folder))
        os.environ["DTRAIN_HOME"] = str(server.store)
        os.chdir(server.root)
        Path("printer.py").write_text(PRINTER)
        server.start()
        try:
            lab = Lab(server, browser.new_page(viewport={"width": 1280, "height": 800}))
            lab.open()
            lab.page.wait_for_timeout(2000)
            idle = quantiles(lab.page.evaluate(WATCHER, 3)["frames"], n=20)[-1]
            quiet, flood = Watch(lab, 7), Watch(lab, FLOOD)
        finally:
            server.stop()
    ratio = flood.slow_frame / idle
    frames = f"{flood.slow_frame:.0f} ms = {ratio:.2f} × the idle page ({idle:.0f} ms)"
    frames += f", and {max(flood.frames):.0f} ms at worst"
    return [
        quiet.report_waits("print to screen"),
        report("a flood, lines a second", f"{flood.rate:,.0f}", f"{FLOOD:,}", flood.rate > 0.98 * FLOOD),
        flood.report_waits("  print to screen"),
        report("  95th percentile of frames", frames, "≤ 3 ×", ratio <= 3),
    ].count(False)


if __name__ == "__main__":
    sys.exit(main())
