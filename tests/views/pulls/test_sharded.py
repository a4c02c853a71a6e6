"""Sharded models and tensors come back whole. The oracle is the same training in one process."""

import shutil

import pytest

import jupyter_dtrain as dtrain
from tests.runtime.system.test_gpus import require_gpus
from tests.support.jobs import until

pytestmark = pytest.mark.slow

MODELS = """
import copy, torch
from torch import nn
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 5), nn.Linear(5, 7)
        self.block = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5))
        self.head.weight, self.scale = self.embed.weight, nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, x):
        self.calls += 1
        return self.head(self.block(self.embed(x))) * self.scale.to(self.head.bias.dtype)
x = torch.arange(7)
def train(net, optimiser=None):
    optimiser = optimiser or torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x).cpu(), x.cpu()).backward()
        optimiser.step()
    return optimiser
def assert_same(net, optimiser, other, others):
    torch.testing.assert_close(dict(net.state_dict()), dict(other.state_dict()))
    for name, parameter in net.named_parameters():
        expected = other.get_parameter(name)
        assert type(parameter) is nn.Parameter and not vars(parameter), name
        torch.testing.assert_close(parameter.grad, expected.grad)
        torch.testing.assert_close(optimiser.state[parameter], others.state[expected])
    for module, expected in zip(net.modules(), other.modules()):
        assert type(module) is type(expected) and vars(module).keys() == vars(expected).keys(), vars(module)
        assert not any(table for name, table in vars(module).items() if "hook" in name), vars(module)
    assert net.head.weight is net.embed.weight
start = Net()
def trained():
    net = copy.deepcopy(start)
    return net, train(net)
"""
IMPORTS = """
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, MixedPrecisionPolicy, fully_shard
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import *
from torch.distributed.tensor.parallel import *
dist.init_process_group()
rank = dist.get_rank()
"""
EVERY_WAY = """
line, mesh = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
untrained = sharded.head.bias.detach()
fully_shard(sharded.block, mesh=line), fully_shard(sharded, mesh=line)
fully_shard(hybrid, mesh=mesh)
parallelize_module(both.block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
pending = both.block(torch.ones(5))  # torch has yet to wait for its all-reduce
fully_shard(both, mesh=mesh["dp"])
cpu = torch.device("cpu")
flat.block = FSDP(flat.block, device_id=cpu)
flat = FSDP(flat, device_id=cpu)
policy = dist.fsdp.wrap.ModuleWrapPolicy([nn.Sequential])
wrapped = FSDP(original, device_id=cpu, use_orig_params=True, auto_wrap_policy=policy)
with torch.device("meta"):
    new = Net()
fully_shard(new, mesh=line).to_empty(device="cpu")
whole = start.state_dict()
new.load_state_dict({k: distribute_tensor(v, line, [Shard(0)]) if v.dim() else v for k, v in whole.items()})
optimisers = [*map(train, (sharded, hybrid, both, flat, new)), train(wrapped, earlier)]
state = sharded.state_dict()
if rank == 0:
    bias = sharded.head.bias.detach()
norm = nn.utils.get_total_norm([each.grad for each in sharded.parameters()])

half = fully_shard(half, mesh=line, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
with torch.no_grad():
    half(x)  # leaves gathered parameters of low precision in the module

table, mine = torch.arange(35.0).view(5, 7), torch.tensor([rank + 1.0])
loose = {
    "columns": distribute_tensor(table, line, [Shard(1)]).t(),
    "blocks": [distribute_tensor(table, mesh, each) for each in ([Shard(0)] * 2, [Replicate(), Shard(1)])],
    "some": distribute_tensor(table, DeviceMesh("cpu", [1, 3]), [Shard(0)]),
    "partial": [DTensor.from_local(mine, line, [Partial(each)]) for each in ("sum", "avg", "max")],
}
pair = DTensor.from_local(mine, mesh["tp"], [Shard(0)])
own = DTensor.from_local(mine, line, [Replicate()])
if rank == 0:
    lone, mixed = pair * 2, [1, pair * 3]
freed.untyped_storage().resize_(0)
dist.destroy_process_group()
"""


def error_of(notebook, code):
    with pytest.raises(AssertionError) as caught:
        notebook.run(code)
    return str(caught.value)


@pytest.mark.timeout(300)
def test_every_way_of_sharding_comes_back_as_the_kernels_plain_model(notebook, store):
    notebook.run(
        MODELS,
        "sharded, hybrid, both, flat, original, half = (copy.deepcopy(start) for _ in range(6))\n"
        "earlier, freed = torch.optim.Adam(original.parameters(), 0.1), torch.ones(9)\n"
        "before, weight, view = flat, sharded.head.weight, sharded.head.weight.detach()",
        f"%%dtrain submit --nodes 2 --procs 2 --pull pair,own,new --as job{IMPORTS}{EVERY_WAY}",
        "%dtrain pull",
        """
expected, states = trained()
nets = sharded, hybrid, both, flat, new, original
for net, optimiser in zip(nets, optimisers):
    assert_same(net, optimiser, expected, states)
assert bias.equal(sharded.head.bias) and flat is before and wrapped is original and optimisers[-1] is earlier
assert sharded.head.weight is weight and view.equal(weight) and untrained.equal(start.head.bias)
torch.testing.assert_close(dict(state), dict(expected.state_dict()))
torch.testing.assert_close(norm, nn.utils.get_total_norm([each.grad for each in expected.parameters()]))
torch.testing.assert_close(pending, start.block(torch.ones(5)))
torch.testing.assert_close(list(half.parameters()), list(start.parameters()))
for copied in job.result("sharded"), job.result("flat"), job.result("new", rank=3):
    assert type(copied) is Net
    torch.testing.assert_close(copied.state_dict(), expected.state_dict())
train(expected, states)
for net, optimiser in zip(nets, optimisers):
    assert_same(net, train(net, optimiser), expected, states)
assert all(each.equal(table) for each in (loose["columns"].t(), *loose["blocks"], loose["some"]))
""",
    )
    assert notebook.value("[each.item() for each in loose['partial']]") == [10, 2.5, 4]
    pairs = notebook.value("[each.tolist() for each in job.result('pair', rank='all')]")
    assert pairs == [[1, 2], [1, 2], [3, 4], [3, 4]]
    assert notebook.value("[each.item() for each in job.result('own', rank='all')]") == [1, 2, 3, 4]
    assert notebook.value("mixed[0]") == 1
    for name, use in ("lone", "lone + 1"), ("mixed", "mixed[1] + 1"), ("lone", "job.result('lone')"):
        assert f"`{name}` is sharded over the ranks, and not all of them held" in error_of(notebook, use)

    results = store.folder(dtrain.get_job().id).results
    (results / "shards/3/0.bin").write_bytes(b"")  # as when a node is lost during its upload
    assert "no shards from rank 3" in error_of(notebook, "job.result('sharded')")
    assert notebook.value("job.result('hybrid').head.bias.shape") == (7,)  # ranks 0 and 1 have all of it
    shutil.rmtree(results / "ranks/3")
    assert "Rank 3 of job" in error_of(notebook, "job.result('own', rank='all')")


@pytest.mark.timeout(300)
def test_shards_are_kept_when_a_rank_is_stopped_inside_a_collective(notebook, store):
    body = """
fully_shard(net), fully_shard(frozen)
optimiser, large = train(net), ones(1 << 20, device_mesh=net.scale.device_mesh, placements=[Shard(0)])
made = fully_shard(nn.Linear(800, 800))
made.weight.data.fill_(3)
print("trained", flush=True)
if rank == 0:
    frozen.bias.grad = torch.ones_like(frozen.bias)
    net(x)
__import__("time").sleep(600)
"""
    notebook.run(
        MODELS,
        "net, frozen = copy.deepcopy(start), nn.Linear(300, 300)\nbefore = frozen.weight.clone()",
        f"%%dtrain submit --procs 2 --detach --max-size 2M{IMPORTS}{body}",
    )
    job = dtrain.get_job()
    until(lambda: job.logs().count("trained") == 2)
    job.cancel()
    notebook.run(
        "%dtrain pull", "assert_same(net, optimiser, *trained())\nassert frozen.weight.equal(before)"
    )
    assert notebook.value("frozen.bias.grad") is None  # only rank 0 had its part
    assert "`large` is sharded, with 8,388,608 bytes in all" in error_of(notebook, "large + 1")
    assert notebook.value("made.weight.sum().item()") == 3 * 800 * 800  # over --max-size too, but a model
    stored = sum(each.stat().st_size for each in store.folder(job.id).results.rglob("*.bin"))
    assert stored < 800 * 801 * 8 + 100_000


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shard",
    [
        "fully_shard(net.block), fully_shard(net)",
        "net = FSDP(net, device_id=rank)",
        "net = FSDP(net, device_id=rank, use_orig_params=True, cpu_offload=dist.fsdp.CPUOffload(True))",
    ],
)
def test_a_model_that_was_sharded_over_gpus_comes_back_on_the_cpu(notebook, shard):
    require_gpus(2)
    notebook.run(MODELS, "net = copy.deepcopy(start)")
    body = f"torch.cuda.set_device(rank)\n{shard}\nx = x.cuda()\noptimiser = train(net)\nx = x.cpu()"
    notebook.run(f"%%dtrain submit --procs 2 --accelerator gpu:2{IMPORTS}{body}")
    notebook.run("assert_same(net, optimiser, *trained())")


def test_a_model_whose_sharding_is_not_understood_is_left_as_it_was(notebook):
    body = "fully_shard(model); steps = 3\ntype(model)._get_fsdp_state = None  # as in another torch"
    notebook.run(
        "import torch\nmodel = torch.nn.Linear(2, 2)\nweight = model.weight",
        f"%%dtrain submit --procs 1{IMPORTS}{body}",
    )
    assert notebook.value("type(model).__name__, model.weight is weight, steps") == ("Linear", True, 3)
    assert "sharded over the ranks" in error_of(notebook, "model(torch.ones(2))")
