"""Tests which jobs are distributed, and how their ranks start."""

import json
import os
import re
import subprocess
import types

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain import capture
from tests.support.jobs import events, failure_of, status, submit, write
from tests.support.notebooks import PAPERMILL, write_notebook

pytestmark = pytest.mark.usefixtures("project")


def decision(dry_run):
    found = re.search(r"^  distribute (.*)", dry_run, re.MULTILINE)
    return found and found[1]


def decide(code, **flags):
    return decision(submit(f"import torch\n{code}", dry_run=True, **{"procs": 2, **flags}))


@pytest.mark.parametrize(
    "code",
    [
        "dtrain.log(loss=1), dtrain.device(), dtrain.checkpoint(), dtrain.checkpoint_dir()",
        "import torch.distributed as dist, deepspeed\nfrom transformers import Trainer",
        "import peft, transformers\nrank = 8\npeft.LoraConfig(r=rank), transformers.get_scheduler",
        "table['RANK'], os.environ['LORA_RANK'], args.rank, torch.linalg.matrix_rank",
        "torch.distributions.Normal, torch.nn.DataParallel, torch.nn.parallel.DataParallel",
        "import lightning as L\nclass Net(L.LightningModule): pass\nL.seed_everything(0)",
        "from accelerate.utils import set_seed\nset_seed(0)",
        "from own import Trainer\nTrainer().fit()",
    ],
)
def test_code_with_no_sign_of_ranks_is_distributed(code):
    write("own.py", "class Trainer: pass")
    assert decide(code) == "yes, each batch is shared among 2 ranks"


@pytest.mark.parametrize(
    ("code", "sign"),
    [
        ("import torch.distributed as dist\ndist.barrier()", "uses torch.distributed"),
        ("from torch.nn.parallel import DistributedDataParallel as DDP\nDDP(1)", "DistributedDataParallel"),
        ("torch.utils.data.DistributedSampler", "DistributedSampler"),
        ("dtrain.is_primary()", "uses dtrain.is_primary"),
        ("import own", "reads LOCAL_RANK"),
        ("[os.environ[name] for name in ('SEED', 'NODE_RANK')]", "reads NODE_RANK"),
        ("os.environ['MASTER_ADDR']", "reads MASTER_ADDR"),
        ("os.system('echo $DTRAIN_RANK')", "reads DTRAIN_RANK"),
        ("from transformers import *\nSeq2SeqTrainer()", "transformers.Seq2SeqTrainer"),
        ("import trl\ntrl.SFTTrainer()", "trl.SFTTrainer"),
        ("import accelerate\naccelerate.Accelerator()", "accelerate.Accelerator"),
        ("import pytorch_lightning as pl\npl.Trainer()", "pytorch_lightning.Trainer"),
        ("from lightning.fabric import Fabric\nFabric()", "Fabric"),
        ("import ignite.distributed as idist\nidist.auto_model(1)", "ignite.distributed"),
        ("import keras\nkeras.Sequential().fit()", "Keras's fit"),
        ("os.system('python child.py')", "runs torch in another process"),
    ],
)
def test_a_sign_of_ranks_leaves_the_job_as_it_is_written(code, sign):
    write("own.py", "from os import getenv\ndef where(): return getenv('LOCAL_RANK')")
    write("child.py", "import torch")
    assert re.fullmatch(f"no, since its code .*{sign}", decide(code))


def test_a_cells_signs_are_those_of_the_kernels_names_that_it_needs():
    namespace = {"__name__": "__main__", "dist": types.ModuleType("torch.distributed"), "env": os.environ}

    def sign_in(body):
        return capture.capture(capture.Cell(body), capture.Options(), namespace).rank_sign

    assert sign_in("dist = 2.5\nprint(dist.real)") == sign_in("def nearest(dist): return dist.min()") == ""
    assert sign_in("def nearest(dist): return dist.min()\ndist.barrier()") == "uses torch.distributed"
    assert sign_in("env['RANK']") == "reads RANK"


def test_only_a_job_of_several_torch_ranks_can_be_distributed():
    assert decide("", procs=1) is decide("", framework="none") is None
    assert decision(submit("pass", procs=2, framework="torch", dry_run=True)) is None
    assert decide("", procs=1, nodes=3) == "yes, each batch is shared among 3 ranks"
    assert decide("", distribute=False) == "no, since it has --distribute=false"
    assert decide("torch.multiprocessing.spawn(print)", nodes=2) == "no, since its code starts its own ranks"
    assert "not distributed, since its code uses dtrain.rank" in submit(
        "import torch\ndtrain.rank()", procs=2, distribute=True, dry_run=True
    )
    write("dtrain.toml", "[defaults]\ndistribute = false")
    assert decide("").startswith("no") and decide("", distribute=True).startswith("yes")


@pytest.mark.slow
def test_ranks_draw_alike_until_the_code_turns_out_to_know_about_ranks():
    code = """
        import importlib, json, random, numpy, torch
        drawn = [random.random(), numpy.random.rand(), torch.rand(1).item()]
        dtrain.log(loss=1), dtrain.device()
        hidden = importlib.import_module("torch.distributed")
        hidden.init_process_group()
        total = torch.ones(1)
        hidden.all_reduce(total)
        print(json.dumps([total.item(), *drawn, torch.rand(1).item()]))
        """
    job = submit(code, nodes=2).wait()
    first, second = (json.loads(re.search(r"(?m)^\[\d.*", job.logs(rank))[0]) for rank in range(2))
    assert first[:-1] == second[:-1] and first[0] == 2 and first[-1] != second[-1]
    assert [each["rank"] for each in job.metrics()] == [0]
    assert {each["reason"] for each in events(job, "undistributed")} == {"formed a process group"}


@pytest.mark.slow
def test_an_error_that_all_ranks_reach_is_rank_0s_and_follows_all_its_output():
    code = """
        def never_called(): import torch
        time.sleep(0.5 * (os.environ["dtrain_rank".upper()] == "0"))
        print("so far")
        {}["missing"]
        """
    job = submit(code, procs=2)
    assert failure_of(job).startswith("rank 0 failed") and job.logs(0).startswith("so far\n")


@pytest.mark.slow
def test_a_cell_starts_from_the_kernels_generators_and_papermill_logs_its_split(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    write_notebook(
        "import os, random, torch\nmodel, device = torch.nn.Linear(2, 1), 'cuda:1'\n"
        "rows = torch.random.get_rng_state(), random.getstate()",
        "try: get_ipython().run_cell_magic('dtrain', 'submit --procs 2', 'model.to(device)')\n"
        "except Exception as error: assert 'sees only its own 1 GPU' in str(error)\nelse: assert False",
        "%%dtrain submit --procs 2 --secret MY_TOKEN\n"
        "assert torch.random.get_rng_state().equal(rows[0]) and random.getstate() == rows[1]\n"
        "from jupyter_dtrain.runtime.protocol.rank_channel import report\n"
        "report('split', name=os.environ['MY_TOKEN'], is_training=True, shares=[], reason='x' * 9999)\n"
        "model(torch.ones(4, 2)).sum().backward()",
    )
    done = subprocess.run(PAPERMILL, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    lines = [each["text"] for each in status(dtrain.get_job())["splits"]]
    assert lines and all(done.stderr.count(line) == 1 and len(line) < 1000 for line in lines)
    assert "hunter2" not in done.stderr
