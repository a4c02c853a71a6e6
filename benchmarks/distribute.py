"""A one-process training on two ranks, beside the same training in hand-written DDP under torchrun.

The two take turns, and the median of each is reported. Usage: python -m benchmarks.distribute [ROUNDS]
"""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from .common import kernel, report, scratch

IMPORTS = """
import itertools, resource, time, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
"""
CNN = """
model = nn.Sequential(
    nn.Conv2d(3, 32, 3), {norm}(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), {norm}(64), nn.ReLU(),
    nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 6 * 6, 128), nn.ReLU(), nn.Linear(128, 10),
)
data, batch_size, steps = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,))), 128, 200
"""
LANGUAGE_MODEL = """
class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32_000, 64), nn.Linear(64, 32_000)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.layers(self.embed(tokens), mask))

model, tokens = LanguageModel(), torch.randint(32_000, (512, 65))
data, batch_size, steps = TensorDataset(tokens[:, :-1], tokens[:, 1:].contiguous()), 16, 20
"""
SLOW_LOADER = """
class Images(Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        {work}
        return torch.full((3, 32, 32), index / 4096), index % 10

model, data, batch_size, steps = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), Images(), 64, 30
"""
PLAIN = "loader = DataLoader(data, batch_size, shuffle=True)"
BY_HAND = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
loader = DataLoader(data, batch_size // 2, sampler=torch.utils.data.DistributedSampler(data))
"""
TRAINING = """
optimiser = torch.optim.AdamW(model.parameters())
batches = itertools.chain.from_iterable(itertools.repeat(loader))
for step, (x, y) in zip(range(-5, steps), batches):
    if step == 0:
        start = time.perf_counter()
    scores = model(x)
    loss = F.cross_entropy(scores.view(-1, scores.size(-1)), y.view(-1))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
rate, usage = steps / (time.perf_counter() - start), resource.getrusage(resource.RUSAGE_SELF)
print(f"figures {rate} {usage.ru_maxrss} KiB")  # in one write, since two ranks share the output
"""
# Gloo's threads would outlive the group, and may abort Python's exit.
END_BY_HAND = "torch.distributed.barrier(); import os, sys; sys.stdout.flush(); os._exit(0)"

MODELS = {
    "a CNN": CNN.format(norm="nn.Identity"),
    "the CNN with batch norm": CNN.format(norm="nn.BatchNorm2d"),
    "a language model": LANGUAGE_MODEL,
}
LOADERS = {  # each takes 1 or 2 ms for a sample, as decoding a photograph does
    "a loader that computes": SLOW_LOADER.format(work="sum(range(100_000))"),
    "a loader that waits": SLOW_LOADER.format(work="time.sleep(0.002)"),
}


def figures_in(log: str) -> tuple[float, float]:
    """Returns the steps a second, and the peak memory in MiB."""
    [(rate, peak), *_] = re.findall(r"figures (\d+\.\d+) (\d+)", log)
    return float(rate), int(peak) / 1024


def with_dtrain(run: Callable[[str], str], model: str, procs: int) -> tuple[float, float]:
    run(f"%%dtrain submit --procs {procs} --wait --as job\n{IMPORTS}{model}{PLAIN}{TRAINING}")
    return figures_in(run("print(job.logs())"))


def with_torchrun(model: str) -> tuple[float, float]:
    Path("by_hand.py").write_text(f"{IMPORTS}{model}{BY_HAND}{TRAINING}{END_BY_HAND}")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run([*command, "--nproc-per-node", "2", "by_hand.py"], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-5000:])
    return figures_in(done.stdout)


def in_turns(rounds: int, *ways: Callable[[], tuple[float, float]]) -> list[list[float]]:
    """Returns each way's median figures."""
    samples = [[way() for way in ways] for _ in range(rounds)]
    return [list(map(median, zip(*each, strict=True))) for each in zip(*samples, strict=True)]


def beside_ddp(run: Callable[[str], str], name: str, rounds: int) -> bool:
    ways = (lambda: with_dtrain(run, MODELS[name], 2), lambda: with_torchrun(MODELS[name]))
    (rate, peak), (their_rate, their_peak) = in_turns(rounds, *ways)
    figures = f"{rate:.1f} steps/s = {rate / their_rate:.2f} × DDP ({their_rate:.1f})"
    is_fast = report(name, figures, "≥ 0.95 ×", rate >= 0.95 * their_rate)
    figures = f"{peak:.0f} MiB = {peak / their_peak:.2f} × DDP ({their_peak:.0f})"
    return report("  its peak memory", figures, "≤ 1.2 ×", peak <= 1.2 * their_peak) and is_fast


def beside_one_rank(run: Callable[[str], str], name: str, rounds: int) -> bool:
    ours = [functools.partial(with_dtrain, run, LOADERS[name], procs) for procs in (2, 1)]
    (two, _), (one, _), (ddp, _) = in_turns(rounds, *ours, lambda: with_torchrun(LOADERS[name]))
    figures = f"{two:.1f} steps/s = {two / one:.2f} × one rank ({one:.1f}), where DDP has {ddp / one:.2f} ×"
    return report(name, figures, "≥ 1.6 ×", two >= 1.6 * one)


def main(rounds: str = "3") -> int:
    os.environ["OMP_NUM_THREADS"] = "1"  # a rank has one core, as it would have one GPU
    with scratch(), kernel() as run:
        run("%load_ext jupyter_dtrain")
        met = [beside_ddp(run, name, int(rounds)) for name in MODELS]
        met += [beside_one_rank(run, name, int(rounds)) for name in LOADERS]
        return met.count(False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
