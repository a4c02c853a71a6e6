"""Which cells wait for a job that is running. Nothing is launched: the job is only captured."""

import ast
from types import SimpleNamespace

import pytest

EARLIER = """
import dataclasses, json, logging, os, random, shutil, types
import numpy as np, pandas as pd, torch
from pathlib import Path
from torch.utils.data import DataLoader, Dataset
import kit
class Rows(Dataset):
    def __init__(self): self.x = torch.zeros(8, 2)
    def __len__(self): return 8
    def __getitem__(self, i): return self.x[i]
    def set_rows(self, x): self.x = x
class Meter:
    def __init__(self, data): self.data, self.seen = data, []
    def add(self, value): self.seen.append(value)
dataset, X, frame, table = Rows(), torch.zeros(8, 2), pd.DataFrame({"a": [1]}), np.zeros(3)
loader, config = DataLoader(dataset), types.SimpleNamespace(rate=0.1, out="runs")
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), config.rate)
meter, scores, noise, bins = Meter(X), {"best": [0]}, np.ones(4), pd.DataFrame({"a": [None]})
bench, weights, head = types.SimpleNamespace(nets={"a": model}), model.state_dict(), noise[:2]
def score(): return bench.nets["a"](X)
def record(log, value): log["best"].append(value)
def save(net, name): torch.save(net.state_dict(), Path(config.out) / name)
@dataclasses.dataclass
class Settings:
    decay: float = 0.1
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(2, 1)
class Places: notes = "notes.txt"
class Noisy(Rows):
    def __init__(self): self.dice = np.random.default_rng(0)
def load(path="notes.txt"): return open(path)
log = logging.getLogger("training"); log.addHandler(logging.FileHandler("train.log"))
i, settings, net, noisy, nested = 0, Settings(), Net(), Noisy(), {"paths": {"out": "notes.txt"}}
"""
BODY = """
import math, torch
rows = pd.read_csv("train.csv")
for i, batch in enumerate(DataLoader(dataset, 4)):
    loss = (model(batch).sum() + model(X).sum() + table.sum() + frame.a.sum()) * config.rate
    loss /= 2
    loss.backward(); optimizer.step()
    meter.add(loss.item()); record(scores, math.sqrt(2)); kit.count()
    save(model, f"epoch-{i}.pt")
view = noise.reshape(2, 2); view *= 2
np.save("scores", [settings.decay, net(X).item(), len(noisy)]); log.info("done")
bins.fillna(0, inplace=True)
with open("notes.txt", "w") as file: json.dump({"name": "resnet"}, file)
"""
WAITS = [
    *("loss", "model", "score()", "bench", "weights['bias']", "optimizer", "meter", "scores", "head", "bins"),
    *("kit.CALLS", "from kit import calls; calls()", "print(i)", "%time score()", "del model"),
    *("torch.load('runs/epoch-3.pt')", "open('notes.txt')", "!cat notes.txt", "os.listdir(config.out)"),
    *("[open(f'runs/epoch-{n}.pt') for n in (1, 2)]", "list(Path('runs').glob('*.pt'))", "os.listdir()"),
    *("load()", "open(Places.notes)", "open(nested['paths']['out'])", "np.load('scores.npy')", "noisy[0]"),
    *("frame.query('a > @loss')", "open('train.log')", "!python evaluate.py", "%run evaluate.py"),
    *("shutil.make_archive('all', 'zip')", "list(Path().glob('*'))"),
]
DOES_NOT = [
    *("dataset[0], len(dataset)", "X.mean(), table.sum(), frame.describe()", "config.rate", "x = 1"),
    *("torch.ones(2), np.mean([1])", "math.floor(2.5)", "for i in range(3): print(i)", "model = None"),
    *("pd.read_csv('train.csv')", "print('resnet')", "def later(): return model", "import other; other.N"),
    *("settings.decay", "print(Net)", "torch.manual_seed(1); torch.rand(1)"),
    *("len(loader), loader.dataset[0]", "frame.sample(random_state=0)", "!nvidia-smi"),
]
DRAWS = [
    *("torch.rand(1)", "np.random.normal()", "torch.nn.Linear(1, 1)", "next(iter(DataLoader(dataset)))"),
    *("np.random.beta(1, 1)", "torch.distributions.Normal(0, 1).rsample()", "for batch in loader: pass"),
]


class Waiting:
    """Runs in the notebook's process."""

    def __init__(self, shell, body):
        from jupyter_dtrain import capture
        from jupyter_dtrain.views.pulls.pending import PendingJob

        captured = capture.capture(capture.Cell(body), capture.Options(), shell.user_ns)
        record = SimpleNamespace(
            pull=(), round_trip=True, origin=SimpleNamespace(folder=shell.ev("os.getcwd()"))
        )
        handle = SimpleNamespace(folder=SimpleNamespace(record=record))
        self._shell, self._pending = (
            shell,
            PendingJob(handle, shell.user_ns, captured.effects, True, captured.seeded),
        )

    def among(self, cells):
        from jupyter_dtrain.views.pulls.reach import CellReach

        trees = {cell: ast.parse(self._shell.transform_cell(cell)) for cell in cells}
        for tree in trees.values():
            self._pending.import_for(CellReach(tree, self._shell))
        return [
            cell for cell, tree in trees.items() if self._pending.needed_for(CellReach(tree, self._shell))
        ]


def waiting(notebook, body, cells):
    module = f"__import__('{__name__}', fromlist=['Waiting'])"
    return notebook.value(f"{module}.Waiting(get_ipython(), {body!r}).among({cells})")


@pytest.mark.slow
def test_only_a_cell_that_can_reach_what_the_job_may_change_waits(notebook):
    kit = "CALLS = 0\ndef count():\n    global CALLS\n    CALLS += 1\ndef calls(): return CALLS"
    notebook.write({"kit.py": kit, "other.py": "N = 1", "train.csv": "a\n1", "runs/epoch-0.pt": ""})
    notebook.run(EARLIER)
    assert waiting(notebook, BODY, WAITS + DOES_NOT + DRAWS) == WAITS
    notebook.run("torch.manual_seed(0)")
    assert waiting(notebook, BODY, WAITS + DOES_NOT + DRAWS) == WAITS + DRAWS


ANY_FILE = ["open('model.pt')", "open('old.json')", "os.listdir()", "!python evaluate.py"]
NO_FILE = ["print('done')", "pd.read_csv('train.csv')", "!nvidia-smi"]


def test_a_job_whose_code_does_not_show_what_it_writes_may_write_any_file(notebook):
    notebook.write({"train.py": "", "train.csv": "", "old.json": ""})
    notebook.run("import argparse, io, json, os, subprocess, jupyter_dtrain as dtrain\npd = torch = None")
    unknown = [
        *("!python train.py", "subprocess.run(['sh', 'train.sh'])", "torch.save({}, os.getenv('OUT'))"),
        "args = argparse.ArgumentParser().parse_args([])\nopen(args.save, 'w')",
        "json.load(open('old.json'))['out'].write_text('')",
    ]
    known = [
        *("!nvidia-smi | grep MiB", "torch.save({}, dtrain.output_dir())", "torch.save({}, io.BytesIO())"),
        "with open('other.pt', 'wb') as file: torch.save({}, file)",
    ]
    for body in unknown:
        assert waiting(notebook, f"pd.read_csv('train.csv')\n{body}", ANY_FILE + NO_FILE) == ANY_FILE, body
    for body in known:
        assert waiting(notebook, body, ANY_FILE[:2]) == [], body


@pytest.mark.parametrize(
    ("body", "waits", "does_not"),
    [
        ("ck.with_suffix('.json').write_text('')", "open('runs/last.json')", "open('runs/first.csv')"),
        ("ck.with_name('a.json').open('w')", "open('runs/a.json')", "open('runs/b.json')"),
        ("open('made.py', 'w')", "from made import x", "import csv"),
        ("open('scores.txt', 'w')", "import report", "import csv"),
        ("open(f'net_{os.getpid()}.json', 'w')", "open('net_1.json')", "open(f'data/{os.getpid()}')"),
        ("globals()['made'] = 1", "made", "ck"),
        ("np.add(V, 1, V)", "V", "np.ones(1)"),
        ("os.chdir('runs')", "open('last.pt')", "V + 1"),
        ("%env FOLD=2", "os.environ['FOLD']", "os.sep"),
        ("np.set_printoptions(precision=2)", "print(V)", "print(ck)"),
    ],
)
def test_a_cell_waits_for_what_the_job_changes_indirectly(notebook, body, waits, does_not):
    notebook.write({"report.py": "print(open('scores.txt').read())"})
    notebook.run("import os, pathlib, numpy as np\nck, V = pathlib.Path('runs/last.pt'), np.ones(2)")
    assert waiting(notebook, body, [waits, does_not]) == [waits]
