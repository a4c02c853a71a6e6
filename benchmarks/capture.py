"""Capture's speed and memory: with large values, in a long session, and for each cell that runs."""

import hashlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import cloudpickle
import psutil
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jupyter_dtrain.bundle import write_bundle
from jupyter_dtrain.capture import Cell, Options, capture, hooks

from .common import kernel, report, scratch, seconds

ARRAY = "value = np.random.default_rng(0).random(2**27)"
MODEL = "import torch; value = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(256)))"
EARLIER_CELLS = [
    "import dataclasses, math, numpy as np",
    "@dataclasses.dataclass\nclass Config:\n    rate: float = 0.1\n    epochs: int = {n}",
    "class Model:\n    def __init__(self): self.w = np.zeros(100)\n"
    "    def step(self, x): self.w += config.rate * x + {n}",
    "def train(model):\n    for _ in range(config.epochs): model.step(math.sqrt({n}))",
    "config, model = Config(), Model()",
]
RANK = """
import pathlib, sys
bundle = pathlib.Path(sys.argv[1])
sys.path.insert(0, str(bundle / "lib"))
from jupyter_dtrain.runtime.rank.loader import Loader
loader = Loader(bundle, bundle / "files", 0)
loader.prepare(); loader.load(False); loader.run()
print(flush=True); input()
"""


def within(subject, ratio, target, peer):
    return report(subject, f"{ratio:.2f} × {peer}", f"≤ {target:g} ×", ratio <= target)


def peak_growth(action):
    """Of this process's resident memory."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    action()
    done.set()
    sampler.join()
    return max(samples) - samples[0]


def pack(shell, body, folder):
    bundle = Path(tempfile.mkdtemp(dir=folder)) / "bundle"
    write_bundle(capture(Cell(body), Options(max_size=2**40), shell.user_ns), bundle, folder / "blobs")
    return bundle


def large_value(shell, folder, what, cell, buffers):
    shell.run_cell(cell, store_history=True).raise_error()
    views = [memoryview(array).cast("B") for array in shell.ev(buffers)]
    size, place = sum(map(len, views)), folder / "scratch"

    def write_and_hash(pieces):
        digest = hashlib.sha256()
        with open(place / "peer", "wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)

    def afresh(action):
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir()
        return seconds(action)

    contestants = (
        lambda: write_and_hash(views),
        lambda: write_and_hash([cloudpickle.dumps(shell.user_ns["value"])]),
        lambda: pack(shell, "value", place),
    )
    rounds = [[afresh(each) for each in contestants] for _ in range(5)]
    floor, pickled, ours = map(statistics.median, zip(*rounds, strict=True))
    peer = f"writing and hashing it ({floor:.2f} s; cloudpickle {pickled / floor:.2f} ×)"
    yield within(f"{what}, capture", ours / floor, 1.5, peer)
    growth = peak_growth(lambda: afresh(contestants[-1]))
    yield within(f"{what}, kernel memory", growth / size, 0.1, "its size")

    bundle = pack(shell, f"sum(array.sum() for array in {buffers});", place)
    written = sum(file.stat().st_size for file in (bundle / "values").iterdir() if file.stat().st_nlink < 3)
    yield within(f"{what}, after an edit", written / size, 0.01, "its size written again")
    yield within(f"{what}, two ranks", memory_of_ranks(bundle) / size, 1.1, "its size in memory")


def memory_of_ranks(bundle):
    command = [sys.executable, "-c", RANK, bundle]
    ranks = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    maps = [region for rank in ranks for region in psutil.Process(rank.pid).memory_maps()]
    for rank in ranks:
        rank.communicate(b"\n")
    return sum(region.pss for region in maps if region.path.startswith(str(bundle / "values")))


def crowded_kernel(shell, folder):
    def ordinary(round_number):
        """With new text each time, so that no cache has seen it."""
        for cell in EARLIER_CELLS:
            shell.run_cell(cell.format(n=round_number), store_history=True).raise_error()
        return seconds(lambda: capture(Cell("train(model)"), Options(), shell.user_ns))

    ordinary(0)
    fresh = statistics.median(map(ordinary, range(1, 10)))
    trivial = statistics.median(seconds(lambda: pack(shell, "print(1)", folder)) for _ in range(9))
    for number in range(1000):
        names = "\n".join(f"v{number}_{part} = [{number}]" for part in range(4))
        shell.run_cell(f"{names}\ndef f{number}(): return {number}\nv{number}_0.sort()", store_history=True)
    crowded = statistics.median(map(ordinary, range(10, 19)))
    peer = f"a fresh one's {fresh * 1000:.0f} ms (a one-line cell and its bundle: {trivial * 1000:.0f} ms)"
    return within("capture in a crowded kernel", crowded / fresh, 2, peer)


def tracking_cost():
    times = {"install": [], "uninstall": []}
    with kernel() as run:
        run("from jupyter_dtrain.capture import hooks")
        for _ in range(40):
            for hook, samples in times.items():
                run(f"hooks.{hook}(get_ipython())")
                samples += [seconds(lambda: run("pass")) for _ in range(15)]
    tracked, plain = map(statistics.median, times.values())
    return within("tracking, empty cell", tracked / plain, 1.05, f"the round trip ({plain * 1000:.1f} ms)")


def measure(folder):
    yield tracking_cost()
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    hooks.install(shell)
    yield crowded_kernel(shell, folder)
    yield from large_value(shell, folder, "1 GiB array", ARRAY, "[value]")
    yield from large_value(
        shell, folder, "1 GiB model", MODEL, "[p.data.numpy() for p in value.parameters()]"
    )


if __name__ == "__main__":
    with scratch():
        sys.exit(list(measure(Path.cwd().parent)).count(False))
