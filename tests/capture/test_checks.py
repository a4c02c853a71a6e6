import re

import pytest

from jupyter_dtrain.errors import Refused


def refusal(notebook, body, **shape):
    notebook.pack(body)
    with pytest.raises(Refused) as caught:
        notebook.check(**shape)
    return str(caught.value)


def listed(said):
    """Returns the places of the lines that a refusal says to move, and then of those that use them."""
    return [re.findall(r"(cell \d+, line \d+):", part) for part in said.split("use those objects too")]


@pytest.mark.parametrize(
    "cell",
    [
        "x = dtrain.rank()",
        "n, x = 1, dtrain.world_size()",
        "from jupyter_dtrain import rank\nr = rank()\nx = [1, 2][r::2]",
        "x = int(os.environ.get('LOCAL_RANK', 0))",
    ],
)
def test_a_stored_rank_is_refused_for_several_ranks(notebook, cell):
    notebook.run("import os, jupyter_dtrain as dtrain", cell)
    assert "`x` is worked out from the kernel's" in (said := refusal(notebook, "print(x)"))
    assert "(cell 2, line" in said
    assert notebook.check(world_size=1) == ()


def test_asking_for_the_rank_later_is_fine(notebook):
    notebook.run("import jupyter_dtrain as dtrain\nask = lambda: dtrain.rank()\nx = dtrain.rank()", "x = 5")
    notebook.pack("print(ask(), x)")
    assert notebook.check(framework="none") == ()


def test_torch_ranks_with_no_sign_of_cooperation_are_warned_of(notebook):
    notebook.pack("import torch")
    group, sharding = notebook.check()
    assert "process group" in group and "DistributedSampler" in sharding
    notebook.pack(
        "import torch.distributed as dist\ndist.init_process_group()\nrows = [1, 2][dist.get_rank()]"
    )
    assert notebook.check() == ()
    notebook.pack("from transformers import Trainer\nTrainer().train()")
    assert notebook.check() == ()


@pytest.mark.slow
def test_torch_state_made_for_one_process(notebook):
    notebook.run("""
import accelerate, torch, transformers
from torch.utils.data import DataLoader, DistributedSampler
loader = DataLoader(range(4), sampler=DistributedSampler(range(4), 1, 0))
arguments = transformers.TrainingArguments("out", use_cpu=True)
trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments)
accelerator = accelerate.Accelerator(cpu=True)
device = torch.device("cuda" if torch.cuda.is_available() and False else "cpu")
host, gpu = torch.device("cpu"), torch.device("cuda:0")
loss = torch.ones(1, requires_grad=True) * 2
""")
    assert "`loader.sampler` is a DistributedSampler" in refusal(notebook, "loader")
    assert "`trainer` is a Trainer" in refusal(notebook, "trainer.train()")
    assert "`accelerator` is an Accelerator" in refusal(notebook, "accelerator")
    assert "`arguments`" in refusal(notebook, "arguments", world_size=1, gpus=True)
    assert notebook.check(world_size=1) == ()
    assert "`device` is the kernel's CPU" in refusal(notebook, "device", gpus=True)
    assert notebook.check(framework="none") == ()
    job = notebook.pack("host, gpu, loss")
    assert [warning.split()[0] for warning in notebook.check(framework="none", gpus=True)] == [
        "`host`",
        "`gpu`",
    ]
    assert "autograd graph" in job.warnings[0]

    notebook.run(
        "net = torch.nn.Linear(1, 1)\nrows = DataLoader(range(4))\nsgd = torch.optim.SGD(net.parameters())"
        "\nschedule = torch.optim.lr_scheduler.StepLR(sgd, 1)",
        "accelerator = accelerate.Accelerator()\nnet, sgd, rows = accelerator.prepare(net, sgd, rows)",
        "steps = 3 * len(rows)\nprint(steps)\nother = 5\narguments.max_steps = steps",
    )
    assert listed(refusal(notebook, "net, sgd, rows, steps, other, schedule")) == [
        [
            "cell 2, line 2",
            "cell 2, line 3",
            "cell 2, line 4",
            "cell 3, line 1",
            "cell 3, line 2",
            "cell 4, line 1",
        ],
        ["cell 4, line 2", "cell 4, line 4"],
    ]
    notebook.run("arguments.max_steps = 4\ntrainer.add_callback(transformers.PrinterCallback)")
    moved, _ = listed(refusal(notebook, "trainer.train()"))
    assert {"cell 1, line 5", "cell 1, line 6", "cell 4, line 4", "cell 5, line 1", "cell 5, line 2"} < {
        *moved
    }


@pytest.mark.slow
def test_a_keras_model_must_be_made_in_the_strategys_scope(notebook):
    notebook.run("import keras\nmodel = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])")
    assert "strategy.scope()" in refusal(notebook, "model.fit()", framework="tensorflow")
    assert notebook.check(world_size=1, framework="tensorflow") == ()
