import shutil

import pytest

NET = """
import math
SCALE = 2
class Net:
    def __init__(self): self.weights = [1]
    def __call__(self): return math.floor(self.weights[0] * SCALE)
net = Net()
"""


@pytest.fixture
def trained(notebook):
    notebook.run(NET)
    return notebook.pack("net.weights[0] = 5\nweights = net.weights", pull=["net", "weights"]).run()


def test_values_are_instances_of_the_kernels_classes_and_keep_their_aliases(notebook, trained):
    assert notebook.pull(trained) == {}
    assert notebook.value("type(pulled['net']) is Net, pulled['net'].weights is pulled['weights']") == (
        True,
        True,
    )
    assert notebook.value("pulled['net'](), net()") == (10, 2)


def test_a_new_kernel_uses_its_class_of_the_same_name(open_notebook, trained):
    later = open_notebook()
    later.run(NET)
    later.pull(trained)
    assert later.value("type(pulled['net']) is Net")


def test_a_new_kernel_without_the_class_rebuilds_it_and_can_submit_it_again(open_notebook, trained):
    later = open_notebook()
    later.pull(trained)
    shutil.rmtree(trained.bundle)
    later.run("model = pulled['net']")
    assert later.value("model(), 'SCALE' in globals()") == (10, False)
    assert later.answer("answer = model()") == 10


def test_code_defined_in_the_cell_comes_back_with_the_globals_that_it_reads(notebook):
    notebook.run("hidden = 1")
    body = """
import math as m, threading
hidden, lock = 64, threading.Lock()
class Model:
    def width(self): return m.isqrt(hidden)
    def locked(self): return lock.locked()
model = Model()
"""
    job = notebook.pack(body, pull=["model", "Model"]).run()
    assert notebook.pull(job) == {}
    assert notebook.value("pulled['model'].width(), type(pulled['model']) is pulled['Model'], hidden") == (
        8,
        True,
        1,
    )
    notebook.run("model = pulled['model']")
    assert notebook.answer("answer = model.width()") == 8


def test_a_closure_comes_back_with_the_jobs_state(notebook):
    notebook.run(
        "def meter():\n    seen = []\n    return lambda: seen.append(1) or len(seen)\ntick = meter()"
    )
    notebook.pull(notebook.pack("tick(), tick()", pull=["tick"]).run())
    assert notebook.value("pulled['tick'](), tick()") == (3, 1)


def test_a_value_that_cannot_come_back_costs_no_other(notebook):
    secret = "made-up-secret-9000"
    body = """
import os, sys, threading
open("only_there.py", "w").write("class Thing: pass")
import only_there
good, locked, leaky, foreign = [1], {"a": [threading.Lock()]}, {"key": os.environ["KEY"]}, only_there.Thing()
def reads_leaky(): return leaky
if not good: never = 1
"""
    names = ["locked", "leaky", "foreign", "never", "good", "reads_leaky"]
    job = notebook.pack(body, pull=names, secrets={"KEY": secret}).run()
    problems = notebook.pull(job)
    assert notebook.value("list(pulled), pulled['good']") == (["good", "reads_leaky"], [1])
    assert "`locked['a'][0]` is a lock" in problems["locked"]
    assert "`leaky['key']` holds the secret KEY" in problems["leaky"]
    assert "No module named 'only_there'" in problems["foreign"]
    assert "was not defined" in problems["never"]
    assert not any(secret.encode() in file.read_bytes() for file in job.results.iterdir())


def test_arrays_come_back_writable_with_their_overlaps_and_outlive_the_job(notebook):
    job = notebook.pack(
        "import numpy\nwhole = numpy.zeros(10**6)\npart = whole[:2]", pull=["whole", "part"]
    ).run()
    notebook.pull(job)
    assert sum(file.stat().st_size for file in job.results.iterdir()) < 8_100_000
    for file in job.results.iterdir():
        file.write_bytes(b"")
    notebook.run("pulled['part'] += 1")
    assert notebook.value("float(pulled['whole'].sum())") == 2


@pytest.mark.slow
def test_torch_wrappers_come_back_as_their_module_and_shards_as_tensors(notebook):
    notebook.run("import torch\nclass Net(torch.nn.Linear): pass\nnet = Net(2, 2)")
    body = """
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
net = torch.compile(torch.nn.parallel.DistributedDataParallel(net), backend="eager")
optimizer = torch.optim.SGD(net.parameters(), lr=1)
shards = {"w": distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])}
"""
    problems = notebook.pull(notebook.pack(body, pull=["net", "optimizer", "shards"]).run())
    assert problems == {} and notebook.value("pulled['shards']['w'].tolist()") == [1, 1]
    assert notebook.value("type(pulled['net']) is Net")
    assert notebook.value("pulled['optimizer'].param_groups[0]['params'][0] is pulled['net'].weight")


@pytest.mark.slow
def test_definitions_come_back_from_other_pythons(notebook, other_python):
    body = """
import dataclasses, enum, pathlib
class Phase(enum.Enum):
    FIT = 1
@dataclasses.dataclass
class Report:
    phase: Phase
    path: pathlib.Path
    def steps(self): return [lambda: n for n in (1, 2)]
def scaled(k): return (lambda x: x * k), (lambda x: x + k)
report, pair = Report(Phase.FIT, pathlib.Path("a")), scaled(3)
steps = report.steps()
"""
    assert notebook.pull(notebook.pack(body, pull=["report", "pair", "steps"]).run(other_python)) == {}
    answer = notebook.value("repr(pulled['report']), [f(2) for f in pulled['pair']], pulled['steps'][0]()")
    assert answer == ("Report(phase=<Phase.FIT: 1>, path=PosixPath('a'))", [6, 5], 2)


@pytest.mark.gpu
@pytest.mark.slow
def test_gpu_tensors_go_to_the_ranks_gpu_and_come_back_on_the_cpu_where_there_is_none(
    notebook, open_notebook
):
    notebook.run("import torch")
    if not notebook.value("torch.cuda.is_available()"):
        pytest.skip("needs a GPU")
    notebook.run("whole = torch.zeros(4, device='cuda')\npart = whole[:2]")
    job = notebook.pack("part += 1\nassert whole.is_cuda", pull=["whole"]).run()
    later = open_notebook()
    later.run("%env CUDA_VISIBLE_DEVICES=")
    later.pull(job)
    assert later.value("pulled['whole'].device.type, pulled['whole'].tolist()") == ("cpu", [1, 1, 0, 0])


def test_a_class_that_its_base_refers_to_is_still_the_kernels_own(notebook):
    notebook.run(
        "class Base: known = []\nclass Child(Base): pass\nBase.known.append(Child)\nchildren = [Child()]"
    )
    notebook.run("del Base, Child")
    notebook.pull(notebook.pack("child = children[0]", pull=["child"]).run())
    assert notebook.value("type(pulled['child']) is type(children[0])")
