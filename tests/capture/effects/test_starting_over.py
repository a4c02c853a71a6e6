"""A job with --retries says at the submit that a retry would start over, unless it may resume."""

import pytest

from tests.support.jobs import submit

TRAINER = "import transformers as hf\nhf.Trainer(None, hf.TrainingArguments({})).train()\n"
LIGHTNING = "import lightning\nfrom lightning.pytorch.callbacks import *\nlightning.Trainer({}).fit(0)\n"
BY_HAND = "import torch\npath = {}\nif os.path.exists(path): torch.load(path)\ntorch.save(0, path)"
CASES = {
    "print(1)": "the code saves no checkpoint",
    BY_HAND.format("'last.pt'"): "it gets none of the files",
    BY_HAND.format("dtrain.output_dir() / 'last.pt'"): "it gets none of the files",
    BY_HAND.format("'checkpoints/last.pt'"): "it gets none of the files",
    BY_HAND.format("dtrain.checkpoint_dir() / 'last.pt'"): "",
    BY_HAND.format("dtrain.output_dir() / 'checkpoints/last.pt'"): "",
    BY_HAND.format("os.environ['AIP_CHECKPOINT_DIR'] + '/last.pt'"): "",
    BY_HAND.format("'/shared/run/last.pt'"): "",
    "import torch\ntorch.load('/shared/data.pt')\ntorch.save(0, 'last.pt')": "it gets none of the files",
    "with dtrain.checkpoint() as folder: pass": "",
    TRAINER.format("'out', save_steps=4"): "",
    TRAINER.format("'out', save_strategy='no'"): 'Write save_strategy="epoch"',
    TRAINER.format("dtrain.checkpoint_dir(), save_strategy='no'"): 'Write save_strategy="epoch"',
    TRAINER.format("**{'save_strategy': 'no'}"): 'Write save_strategy="epoch"',
    TRAINER.format("save_strategy=sys.argv[1]"): "",
    TRAINER.format("save_only_model=True"): "Remove save_only_model",
    TRAINER.format("save_strategy='no'") + TRAINER.format(""): "",
    TRAINER.format("").replace("train()", "hyperparameter_search(), 'train'"): "Use a sweep",
    LIGHTNING.format(""): "",
    LIGHTNING.format("enable_checkpointing=False"): "Remove enable_checkpointing",
    LIGHTNING.format("callbacks=ModelCheckpoint(save_weights_only=True)"): "Remove save_weights_only",
    LIGHTNING.format("callbacks=[ModelCheckpoint(save_weights_only=True), ModelCheckpoint()]"): "",
    LIGHTNING.format("callbacks=ModelCheckpoint(save_top_k=0)"): "save_last=True",
    LIGHTNING.format("callbacks=ModelCheckpoint(save_top_k=0, save_last=True)"): "",
}


@pytest.mark.parametrize(("code", "advice"), CASES.items(), ids=range(len(CASES)))
def test_the_submit_says_why_a_retry_would_start_over(project, code, advice):
    plan = " ".join(submit(code, retries=1, dry_run=True).split())
    assert ("A retry would start over" in plan) == bool(advice)
    assert advice in plan


@pytest.mark.parametrize(("framework", "place"), [("none", "where each rank"), ("dask", "inside a Ray")])
def test_a_library_that_is_not_the_whole_jobs_would_start_over(project, framework, place):
    plan = submit(TRAINER.format(""), retries=1, procs=2, framework=framework, dry_run=True)
    assert f"not resumed {place}" in " ".join(plan.split())


def test_a_job_without_retries_says_nothing(project):
    assert "start over" not in submit("print(1)", dry_run=True)
