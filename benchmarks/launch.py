"""Two ranks, from submit in a warm kernel to result, beside torchrun and two processes started by hand.

The three take turns, and the median of each is reported. Usage: python -m benchmarks.launch [ROUNDS]
"""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .common import kernel, report, scratch, seconds

ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
TRAINING = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimiser, x, y = torch.optim.SGD(model.parameters(), 0.01), torch.rand(256, 256), torch.randint(10, (256,))
for step in range(2100):
    if step == 100:
        start = time.perf_counter()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 20 == 0:
        print(f"step {step} loss={loss.item():.4f}")
print(f"steps a second {2000 / (time.perf_counter() - start)}")
del model, optimiser, loss  # or Gloo's threads outlive the group, and may abort Python's exit
dist.barrier()
dist.destroy_process_group()
"""


@dataclass
class Case:
    name: str
    code: str
    target: float
    tee: bool = False
    rate: bool = False  # measured by the code itself, and more is better


CASES = [
    Case("print one line", "print('hello')", 0.25),
    Case("import torch, one all-reduce", ALL_REDUCE, 0.7),
    Case("1,000,000 log lines", "for i in range(500_000): print(f'line {i}')", 0.8, tee=True),
    Case("training steps a second", TRAINING, 0.98, rate=True),
]


def with_dtrain(case: Case, run: Callable[[str], str]) -> None:
    run(f"%%dtrain submit --procs 2 --wait --as job\n{case.code}")
    run("_ = Path('log-0').write_text(job.logs())")


def with_torchrun(case: Case) -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    tee = ["--tee", "3", "--log-dir", "torchrun-logs"] if case.tee else []
    with open("log-0", "w") as log:
        done = subprocess.run([*command, *tee, "case.py"], stdout=log, stderr=log)
    if done.returncode:
        raise RuntimeError(Path("log-0").read_text()[-5000:])


def by_hand() -> None:
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = []
    for rank in "01":
        with open(f"log-{rank}", "w") as log:
            env = {**shared, "RANK": rank}
            ranks.append(subprocess.Popen([sys.executable, "-u", "case.py"], env=env, stdout=log, stderr=log))
    if [rank.wait() for rank in ranks] != [0, 0]:
        raise RuntimeError(Path("log-0").read_text())


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def measure(case: Case, run: Callable[[str], str], rounds: int) -> bool:
    Path("case.py").write_text(case.code)
    ways = [lambda: with_dtrain(case, run), lambda: with_torchrun(case), by_hand]
    samples: list[list[float]] = [[], [], []]
    for turn in range(rounds):
        for way in [(turn + offset) % 3 for offset in range(3)]:
            sample = seconds(ways[way])
            if case.rate:
                sample = float(re.findall(r"steps a second (\d+\.\d+)", Path("log-0").read_text())[0])
            samples[way].append(sample)
    ours, torchrun, floor = map(median, samples)
    unit = "/s" if case.rate else " s"
    figures = f"{ours:.2f}{unit} = {ours / torchrun:.3f} × torchrun ({torchrun:.2f}{unit})"
    figures += f" = {ours / floor:.2f} × by hand ({floor:.2f}{unit})"
    if case.rate:
        return report(case.name, figures, f"≥ {case.target} ×", ours / torchrun >= case.target)
    return report(case.name, figures, f"≤ {case.target} ×", ours / torchrun <= case.target)


def main(rounds: str = "5") -> int:
    os.environ["OMP_NUM_THREADS"] = "1"  # torchrun's choice, for all three
    with scratch(), kernel() as run:
        run("%load_ext jupyter_dtrain\nfrom pathlib import Path")
        run("%%dtrain submit --wait\npass")
        return [measure(case, run, int(rounds)) for case in CASES].count(False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
