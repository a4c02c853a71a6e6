import pytest

from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.libraries.worlds.shape import JobShape

ON_CPUS = JobShape((2, 2), (0, 0), has_gpus=False)
ON_GPUS = JobShape((2,), (2,), has_gpus=True)
IMPORTS = "import lightning as L, transformers; from accelerate import Accelerator\n"


def refusal(notebook, program, shape=ON_CPUS):
    notebook.pack(IMPORTS + program if isinstance(program, str) else program)
    try:
        notebook.check(shape.world_size, shape=shape)
    except Refused as refused:
        return str(refused)
    return ""


def test_contradictions_are_refused_together_with_the_values_to_write(notebook):
    said = refusal(
        notebook,
        "L.Trainer(devices=4, strategy='ddp_notebook_find_unused_parameters_true')\n"
        "L.Fabric(num_nodes=1, accelerator='gpu')\n"
        "L.Trainer(strategy=L.pytorch.strategies.DDPStrategy(start_method='spawn'))\n"
        "L.Trainer(strategy=L.pytorch.strategies.SingleDeviceStrategy())",
    )
    assert "4 things" in said and "line 3: `devices=4` and" in said and "2 nodes × 2 procs" in said
    assert 'Write `devices=2, num_nodes=2, strategy="ddp_find_unused_parameters_true"`' in said
    assert 'line 4: `num_nodes=1` and `accelerator="gpu"`' in said
    assert 'Write `start_method="popen"`' in said and "--framework none" in said

    on_cpu = (
        "L.Trainer(accelerator='cpu')\nAccelerator(cpu=True)\ntransformers.TrainingArguments(use_cpu=True)"
    )
    assert "3 things" in refusal(notebook, on_cpu, ON_GPUS)
    assert not refusal(notebook, on_cpu)
    assert not refusal(notebook, "L.Trainer(devices=4)", JobShape((1,), (0,), False))


@pytest.mark.parametrize(
    ("shape", "problem", "for_accelerate"),
    [
        (JobShape((1, 2), (0, 0), False), "1 + 2 procs on 2 nodes", False),
        (JobShape((1, 1), (0, 1), True), "nodes that have none", True),
        (JobShape((2,), (1,), True, shares_gpus=True), "a whole GPU", True),
    ],
)
def test_a_shape_that_a_library_cannot_use_is_refused(notebook, shape, problem, for_accelerate):
    assert problem in refusal(notebook, "L.Trainer()", shape)
    assert (problem in refusal(notebook, "Accelerator()", shape)) == for_accelerate


def test_arguments_are_followed_through_values_and_functions(notebook):
    notebook.write(
        {
            "helper.py": "import lightning\ndef make(n):\n    return lightning.Trainer(devices=n)\n",
            "train.py": "from helper import make\ndef main():\n    make(5)\n"
            "if __name__ == '__main__':\n    main()\n",
        }
    )
    notebook.run(
        "import types\nn, config, options = 3, types.SimpleNamespace(n=3), {'devices': '0,1,2'}",
        "def make(n=3):\n    from pytorch_lightning import Trainer\n    return Trainer(devices=n)",
    )
    for code in (
        "L.Trainer(devices=n)",
        "L.Trainer(devices=config.n).fit(0)",
        "L.Trainer(**options)",
        "m = [0, 1, 2]\nfor fold in range(2):\n    trainer = L.Trainer(**dict(devices=m))",
    ):
        assert "Write `devices=2, num_nodes=2`" in refusal(notebook, code), code
    assert refusal(notebook, "make()").startswith("Cell 2, line 3: `devices=3`")
    assert refusal(notebook, ("Script", "'train.py'")).startswith("helper.py, line 3: `devices=5`")
    assert refusal(notebook, ("Module", "'train'")).startswith("helper.py, line 3: `devices=5`")

    for code in (
        "L.Trainer(devices=2, num_nodes=2, strategy='ddp', accelerator='cpu')",
        "L.Trainer(devices='auto', strategy=L.pytorch.strategies.DDPStrategy())",
        "make(2)",
        "make(**vars(config))",
        "n = int('2')\nL.Trainer(devices=n)",
        "config.n = 2\nL.Trainer(devices=config.n)",
        "same = options\nsame.update(devices=2)\nL.Trainer(**options)",
        "if input():\n    n = 2\nL.Trainer(devices=n)",
        "if input():\n    L.Trainer(accelerator='gpu')",
        "try:\n    L.Trainer(accelerator='gpu')\nexcept Exception:\n    L.Trainer()",
        "exec(input())\nL.Trainer(devices=n)",
        "def unused():\n    L.Trainer(devices=3)",
        "def maybe():\n    if input():\n        return\n    L.Trainer(devices=3)\nmaybe()",
        "tester = L.Trainer(devices=1, num_nodes=1)\ntester.test(0)",
    ):
        assert not refusal(notebook, code), code


def test_only_code_that_leaves_its_ranks_to_a_library_starts_them_alike(notebook):
    for code, expected in {
        "L.Trainer()": (True, True),
        "transformers.Trainer(0, transformers.TrainingArguments())": (True, True),
        "Accelerator().backward(0)": (True, True),
        "f = L.Fabric()\nf.backward(0), f.is_global_zero": (True, False),
        "transformers.Trainer().is_world_process_zero()": (True, False),
        "L.Trainer().global_rank": (True, False),
        "a = Accelerator()\na.backward(a.process_index)": (False, False),
        "Accelerator()": (False, False),
        "import os\nL.Trainer(), os.environ['RANK']": (False, False),
        "0": (False, False),
    }.items():
        manifest = notebook.pack(IMPORTS + code).manifest
        assert (manifest["starts_alike"], manifest["ignores_ranks"]) == expected, code
