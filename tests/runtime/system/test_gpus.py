"""Tests which GPUs a node and its ranks get, and what happens when they can't use them."""

import json
import os

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.cluster.dask.worker_service import WorkerService
from jupyter_dtrain.runtime.diagnostics.error_patterns import gpu_hint
from jupyter_dtrain.runtime.distribute import own_gpus
from jupyter_dtrain.runtime.frameworks import env, process_groups
from jupyter_dtrain.runtime.graph.reducers.tensors import own_device
from jupyter_dtrain.runtime.protocol.launch import Launch, Node, Packages
from jupyter_dtrain.runtime.standalone import divide_gpus
from jupyter_dtrain.runtime.system import gpus
from jupyter_dtrain.submission import frameworks as inference
from tests.standins.nvidia_smi import NvidiaSmi
from tests.support.jobs import failure_of, status, submit, write

pytestmark = pytest.mark.usefixtures("project")

# Makes the real torch choose its default backend as it does on a machine with a GPU.
AS_ON_A_GPU = "torch._C._get_accelerator = lambda *_: torch.device('cuda')"


@pytest.fixture
def smi(tmp_path, monkeypatch):
    return NvidiaSmi(tmp_path / "bin", monkeypatch)


@pytest.mark.parametrize(
    ("models", "visible", "names"),
    [
        ("T4 T4 T4", None, ["0", "1", "2"]),
        ("T4 T4 T4", "2, 0,-1,1", ["2", "0"]),
        ("T4 T4", "GPU-bb,7", ["GPU-bb"]),
        ("A100/2 A100", None, ["MIG-0-0", "MIG-0-1", "GPU-bbbb"]),
        ("A100/2 A100/1", "MIG-0-1", ["MIG-0-1"]),
        ("A100/2 A100/1", "1", ["MIG-1-0"]),
        ("", None, []),
    ],
)
def test_gpus_and_mig_slices_are_listed(smi, monkeypatch, models, visible, names):
    smi.install(*models.split())
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = gpus.Gpus(os.environ).visible()
    assert [gpu.name for gpu in found] == names
    assert [reading["id"] for reading in gpus.Gpus(os.environ).read()] == [gpu.uuid for gpu in found]
    if "-1," not in (visible or ""):
        assert [uuid for uuid, _ in WorkerService(None).gpus()] == [gpu.uuid for gpu in found]


def test_an_exports_nodes_divide_the_machines_gpus(smi):
    smi.install(*["T4"] * 8)
    nodes = divide_gpus([Node(gpus=2), Node(gpus=1), Node()], os.environ)
    assert [node.env["CUDA_VISIBLE_DEVICES"] for node in nodes] == ["0,1", "2", ""]


@pytest.mark.parametrize(("procs", "count", "own"), [(2, 4, ["0,1", "2,3"]), (3, 2, ["0", "1", "0"])])
def test_jaxs_ranks_divide_their_nodes_gpus(procs, count, own):
    launch = Launch("job", "jax", (Node(procs=procs, gpus=count),))
    infos = [env.RankInfo(launch, [env.Peer("host", 1)], 0, rank) for rank in range(procs)]
    assert [env.rank_variables(info)["DTRAIN_JAX_DEVICES"] for info in infos] == own


def test_a_launch_without_gpus_can_be_read_by_an_earlier_agent():
    saved = json.loads(Launch("job", "none", (Node(),), packages=Packages()).to_json())
    assert "gpus" not in saved["nodes"][0] and "forks_ranks" not in saved
    assert saved["packages"].keys() == {"pins", "install_pins", "asked", "keep"}


@pytest.mark.parametrize(
    ("framework", "packages", "main"),
    [
        ("ray", {"ray", "transformers"}, "torch"),
        ("jax", {"flax", "torch"}, "jax"),
        ("torch", {"jax", "torch"}, "torch"),
        ("mpi", {"horovod", "tensorflow"}, "tensorflow"),
        ("torch", {"cupy"}, ""),
    ],
)
def test_the_framework_that_must_use_the_gpus(framework, packages, main):
    assert inference.main_framework(framework, packages) == main


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_computes_with_its_backend_though_tensorflow_loads_the_data(monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    assert inference.main_framework("tensorflow", {"keras", "tensorflow"}) == backend
    assert inference.main_framework("tensorflow", {"tensorflow"}) == "tensorflow"


@pytest.mark.slow
def test_a_job_that_cannot_use_its_gpus_fails_before_its_code_runs(smi, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aaaa")  # which no real GPU is
    smi.install("V100", driver=535)
    job = submit("import torch\nprint('trained')", accelerator="V100", procs=2)
    error = failure_of(job)
    assert error.startswith("torch can't use the 1 GPU of node 0: RuntimeError: ")
    assert "Tesla V100-SXM2-16GB with driver 535" in error and "--pip torch==" in error
    assert "--framework" in error and "trained" not in job.logs()
    assert "2 ranks share 1 GPU" in str(status(job))


@pytest.mark.slow
def test_ranks_on_mig_slices_each_see_one_and_form_a_group(smi):
    smi.install("A100/3")
    job = submit(
        f"""
        import torch, torch.distributed as dist
        {AS_ON_A_GPU}
        dist.init_process_group()
        seen, backends = [None, None], dist.get_backend_config()
        dist.all_gather_object(seen, os.environ["CUDA_VISIBLE_DEVICES"])
        interfaces = os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]
        """,
        procs=2,
        pull="seen,backends,interfaces",
    )
    assert job.result() == {
        "seen": ["MIG-0-0", "MIG-0-1"],
        "backends": "cpu:gloo,cuda:gloo",
        "interfaces": ("lo", "=lo"),
    }


def test_a_group_with_no_named_backend_takes_tensors_on_the_cpu_too(monkeypatch):
    import torch
    from torch.distributed.distributed_c10d import BackendConfig

    monkeypatch.setattr(torch._C, "_get_accelerator", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(BackendConfig, "__init__", BackendConfig.__init__)  # so that it is put back
    assert str(BackendConfig("undefined")) == "cuda:nccl"
    process_groups.prepare()
    assert str(BackendConfig("undefined")) == "cpu:gloo,cuda:nccl"
    assert str(BackendConfig("nccl")) == "cuda:nccl"
    assert "dtrain.device()" in gpu_hint("RuntimeError: No backend type associated with device type cpu")


@pytest.mark.parametrize(
    ("references", "forks"),
    [({"accelerate.notebook_launcher"}, True), ({"torch.multiprocessing.spawn"}, False)],
)
def test_a_parent_that_may_fork_its_ranks_leaves_cuda_alone(monkeypatch, references, forks):
    import torch

    launch = Launch("job", "torch", (Node(),), True, inference.may_fork_ranks(references))
    for name, value in env.rank_variables(env.RankInfo(launch, [env.Peer("h", 1)], 0, 0)).items():
        monkeypatch.setenv(name, value)
    calls = []
    for name, answer in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: calls.append(1) or answer)
    assert (own_device("cuda").type, bool(calls)) == (("cpu", False) if forks else ("cuda", True))


@pytest.mark.parametrize(
    ("visible", "own"),
    [
        ("4,5", ["4", "5"]),
        ("0,1,2,3,4", ["0,1", "2,3"]),
        ("0,1", ["0", "1", "0"]),
        ("MIG-0-1", ["MIG-0-1"]),
    ],
)
def test_a_distributed_rank_sees_only_its_own_gpus(monkeypatch, visible, own):
    for rank, expected in enumerate(own):
        given = {"CUDA_VISIBLE_DEVICES": visible, "DTRAIN_LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": len(own)}
        variables = type("Variables", (dict,), {})({name: str(value) for name, value in given.items()})
        monkeypatch.setattr(os, "environ", variables)
        own_gpus.hide_others()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # as many scripts begin
        assert (os.environ["CUDA_VISIBLE_DEVICES"], gpus.own_index(rank, 2)) == (expected, 0)
        assert ("DTRAIN_NO_NCCL" in os.environ) == (len(set(own)) < len(own))
        assert "--distribute=false" in gpu_hint("CUDA error: invalid device ordinal")


@pytest.mark.slow
def test_a_rank_gets_its_nodes_gpus_back_if_the_code_turns_out_to_know_about_ranks(smi):
    smi.install("T4", "T4")
    code = """
        def never_called(): import torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        before = os.environ["CUDA_VISIBLE_DEVICES"]
        print(getattr(dtrain, "local_rank")(), before, os.environ["CUDA_VISIBLE_DEVICES"])
        """
    job = submit(code, procs=2).wait()
    assert [job.logs(rank) for rank in range(2)] == ["0 0 0,1\n", "1 1 0,1\n"]
    assert "called dtrain.local_rank(), so from there on no batch was shared" in str(status(job)["warnings"])


def require_gpus(count):
    if len(gpus.Gpus(os.environ).visible()) < count:
        pytest.skip(f"needs {count} GPUs")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
def test_two_ranks_reduce_tensors_of_both_kinds(count):
    require_gpus(count)
    job = submit(
        """
        import torch, torch.distributed as dist
        dist.init_process_group()
        tensors = [torch.ones(1), torch.ones(1, device=dtrain.device())]
        for each in tensors:
            dist.all_reduce(each)
        seen = [(each.device.type, each.item()) for each in tensors], torch.cuda.device_count()
        """,
        accelerator=f"gpu:{count}",
        procs=2,
        pull="seen",
    )
    assert job.result("seen") == ([("cpu", 2), ("cuda", 2)], count)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2])
def test_a_distributed_cell_trains_on_each_ranks_own_gpu(kernel, count):
    require_gpus(count)
    kernel.run("""
        import copy, torch
        torch.manual_seed(0)
        device, rows = torch.device("cuda:0"), torch.randn(8, 3, device="cuda")
        model = torch.nn.Linear(3, 1).cuda()
        twin = copy.deepcopy(model)
        def train(net):
            net(rows.to(device) + torch.rand(8, 3, device=0)).square().mean().backward()
        with torch.random.fork_rng():
            train(twin)
        """)
    kernel.run(
        f"%%dtrain submit --accelerator gpu:{count} --procs 2 --wait\n"
        "train(model)\nseen = torch.cuda.device_count()"
    )
    assert kernel.value("seen, torch.allclose(model.weight.grad, twin.weight.grad, atol=1e-6)") == (1, True)
    assert "4 on each of 2 ranks" in status(dtrain.get_job())["splits"][0]["text"]


@pytest.mark.gpu
def test_ranks_can_be_forked_though_the_kernel_has_used_a_gpu(kernel):
    require_gpus(1)
    kernel.run(
        "import torch\nweights = torch.randn(2, device='cuda')\ndef work(rank): assert weights.cuda().is_cuda"
    )
    kernel.run(
        "%%dtrain submit --accelerator gpu --wait\n"
        "torch.multiprocessing.start_processes(work, start_method='fork');"
    )
    assert dtrain.get_job().state == "succeeded"


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_a_framework_either_computes_on_its_gpu_or_fails_with_the_fix(framework):
    require_gpus(1)
    job = dtrain.submit(
        write("train.py", f"import {framework}, jupyter_dtrain\nprint(jupyter_dtrain.device())"),
        accelerator="gpu",
    )
    try:
        assert "cpu" not in job.wait().logs(0).splitlines()[-1].lower()
    except dtrain.JobFailed:
        assert job.error.startswith(f"{framework} can't use the 1 GPU") and "--pip" in job.error
