import pytest

SET_UP = """
import copy, os, random, torch, torch.utils.checkpoint, lightning
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line, self.unused = torch.nn.Linear(2, 1), torch.nn.Linear(1, 1)
        self.losses, self.prepare_data_per_node = [], False
    def prepare_data(self):
        random.random()
    def setup(self, stage):
        self.draws = self.all_gather(torch.tensor(random.random())).tolist()
    def forward(self, x, labels, **ignored):  # `Trainer` then passes the number of labels
        return {"loss": (self.line(x)[:, 0] - labels).pow(2).mean()}
    def training_step(self, batch):
        return self(**batch)["loss"]
    def test_step(self, batch):
        self.losses.append(self(**batch)["loss"])
        self.log("loss", self.losses[-1], batch_size=len(batch["x"]))
    def on_test_epoch_end(self):
        self.log("last", self.losses[-1])
    def predict_step(self, batch):
        return batch["labels"].tolist()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows)

class Recomputing(Net):
    def training_step(self, batch):
        x = batch["x"].requires_grad_()
        outputs = torch.utils.checkpoint.checkpoint(self.line, x, use_reentrant=True)
        loss = (outputs[:, 0] - batch["labels"]).pow(2).mean()
        self.log("loss", loss, batch_size=1)
        return loss
    def configure_optimizers(self):
        sgd = super().configure_optimizers()
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd)
        return {"optimizer": sgd, "lr_scheduler": self.plateau, "monitor": "loss"}

def step(net, sgd, loader, backward):
    for batch in loader:
        backward(net(**batch)["loss"])
    sgd.step()

def is_trained(net, reference):
    return torch.allclose(net.line.weight, reference.line.weight, atol=1e-6)

torch.manual_seed(0)
rows = [{"x": torch.randn(2), "labels": torch.tensor(float(n))} for n in range(8)]
loader, whole = DataLoader(rows, batch_size=4), DataLoader(rows, batch_size=8)
reference = Net()
nets = [copy.deepcopy(reference) for _ in range(4)]
nets.append(Recomputing())
nets[4].line = copy.deepcopy(reference.line)
del nets[4].unused
first_loss = reference(**next(iter(whole)))["loss"].item()
step(reference, reference.configure_optimizers(), whole, torch.Tensor.backward)
Accelerator().prepare(nets[3])  # marks the model as prepared
variables = dict(os.environ)
"""

JOB = """%%dtrain submit FLAGS
quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
fitter = lightning.Trainer(max_epochs=1, **quiet)
fitter.fit(nets[0], loader)
tested, predicted = fitter.test(dataloaders=loader, ckpt_path="best"), fitter.predict(nets[0], loader)

streamer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **quiet)
streamer.fit(nets[4], DataLoader(Stream(), batch_size=4))

fabric = lightning.Fabric()
wrapped, fabric_sgd = fabric.setup(nets[1], nets[1].configure_optimizers())
fabric_loader = fabric.setup_dataloaders(loader)
step(wrapped, fabric_sgd, fabric_loader, fabric.backward)

arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=2, optim="sgd", learning_rate=0.1, max_grad_norm=0,
    eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True, greater_is_better=True,
    report_to="none", disable_tqdm=True,
)
trainer = Trainer(nets[2], arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()  # the highest loss counts as best, so every rank goes back to the first step
evaluated = trainer.evaluate()["eval_loss"]
waits = []
trainer.accelerator.wait_for_everyone = lambda: waits.append(1)
trainer.save_model("last")
del trainer.accelerator.wait_for_everyone

accelerator = Accelerator()
prepared, sgd, prepared_loader = accelerator.prepare(nets[3], nets[3].configure_optimizers(), loader)
step(prepared, sgd, prepared_loader, accelerator.backward)

errors = []
for devices, nodes in [(3, 2), (1, 1)]:
    try:
        lightning.Trainer(devices=devices, num_nodes=nodes, **quiet).fit(nets[0], loader)
    except dtrain.DTrainError as error:
        errors.append(str(error))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["--nodes 2 --accelerator none", pytest.param("--procs 2 --accelerator gpu:2", marks=pytest.mark.gpu)],
)
def test_each_library_forms_one_world_and_comes_back_for_one_process(notebook, flags):
    if "gpu" in flags and notebook.value("__import__('torch').cuda.device_count()") < 2:
        pytest.skip("needs a GPU for each of two ranks")
    notebook.run(SET_UP, JOB.replace("FLAGS", flags))
    assert notebook.value("[is_trained(net.cpu(), reference) for net in nets]") == [True] * 5
    steps, monitored, first_loss, kind = notebook.value(
        "streamer.global_step, nets[4].plateau.best, first_loss, type(streamer.train_dataloader).__name__"
    )
    assert (steps, monitored, kind) == (1, pytest.approx(first_loss), "DataLoader")
    loss = pytest.approx(notebook.value("reference(**next(iter(whole)))['loss'].item()"), rel=1e-5)
    assert notebook.value("tested[0]['loss'], evaluated, sum(predicted, [])") == (loss, loss, [*range(8)])
    assert notebook.value("tested[0]['last'], waits") == (loss, [1])
    assert notebook.value("len(nets[0].draws), len(set(nets[0].draws))") == (2, 1)
    wrong, alone = notebook.value("errors")
    assert "`devices=3`" in wrong and "Write `devices=" in wrong and "--framework none" in alone

    notebook.run("nets[2].to(arguments.device); trainer.save_model('saved')")
    assert notebook.value("trainer.evaluate()['eval_loss']") == loss
    assert notebook.value("fitter.test(dataloaders=loader, ckpt_path='best')[0]['loss']") == loss
    assert notebook.value("os.path.exists(fitter.checkpoint_callback.best_model_path)")
    assert notebook.value("len(prepared_loader), len(fabric_loader), accelerator.num_processes") == (2, 2, 1)
    assert notebook.value("accelerator.unwrap_model(prepared) is nets[3]")
    notebook.run(
        "step(wrapped.to(fabric.device), fabric_sgd, fabric_loader, fabric.backward); trainer.train()"
    )
    assert notebook.value("dict(os.environ) == variables and not torch.distributed.is_initialized()")

    # The trainer that the model links back to is no reason to refuse it.
    notebook.run("%%dtrain submit --procs 2 --dry-run\nlightning.Trainer().fit(nets[0], loader)")
    notebook.pack("fitter.fit(nets[0], loader)")
    with pytest.raises(Exception, match=r"cell \d+, line 3: fitter = lightning.Trainer"):
        notebook.check()


SCRIPT = """
import os
from accelerate import PartialState
variables = {name: os.environ.pop(name) for name in ("LOCAL_RANK", "WORLD_SIZE")}
try:
    PartialState()
except Exception as error:
    print(error)
os.environ.update(variables)
PartialState._reset_state()
print("Then", PartialState().num_processes)
"""


@pytest.mark.slow
def test_a_script_that_a_cell_runs_joins_the_world_or_fails(notebook):
    notebook.write({"train.py": SCRIPT})
    notebook.run("%%dtrain submit --procs 2 --accelerator none\nsaid = !python train.py")
    said = notebook.value("' '.join(said)")
    assert "has a world of 1 among the job's 2 ranks" in said and "Then 2" in said
