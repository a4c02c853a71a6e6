"""Tests that training libraries' metrics become curves. The libraries' own records are the oracle."""

import json
import math
import textwrap
from collections import defaultdict

import pytest

from tests.support.jobs import submit

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.slow]


def run(code):
    """Runs a script, and returns its metrics as (step, value) by name, and what it left in `expected`."""
    ending = "import json; print('expected', json.dumps(expected).encode().hex())"  # in hex, it is no metric
    job = submit(textwrap.dedent(code) + ending, pull="none").wait()
    found = defaultdict(list)
    for row in job.metrics():
        for name in row.keys() - {"rank", "step", "time", "attempt"}:
            found[name].append((row["step"], row[name]))
    return dict(found), json.loads(bytes.fromhex(job.logs().rpartition("expected ")[2].split()[0]))


def steps(points):
    return [step for step, _ in points]


def values(points):
    return pytest.approx([value for _, value in points], rel=1e-5)


def test_trainer_lightning_and_writers():
    found, expected = run("""
        sys.modules.update(tensorflow=None, peft=None, datasets=None)  # the libraries would import them
        import lightning as L, torch
        from torch.utils.tensorboard import SummaryWriter
        from transformers import Trainer, TrainingArguments

        expected = {"losses": [], "step_losses": []}

        class Net(torch.nn.Linear):
            def forward(self, x, labels):
                loss = (super().forward(x) - labels).square().mean()
                expected["losses"] += [loss.item()] * self.training
                return {"loss": loss}

        rows = [{"x": torch.randn(2), "labels": torch.randn(1)} for _ in range(8)]
        common = dict(max_steps=4, per_device_train_batch_size=2, save_strategy="no", use_cpu=True)
        arguments = TrainingArguments(
            "out", logging_steps=2, eval_strategy="steps", report_to="tensorboard", **common
        )
        trainer = Trainer(Net(2, 1), arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        trainer.log({"text": "1.5x", "list": [1, 2]})
        expected["history"] = trainer.state.log_history
        Trainer(Net(2, 1), TrainingArguments("out", report_to="none", **common), train_dataset=rows).train()

        class Lit(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                loss = self.net(batch).square().mean()
                expected["step_losses"].append(loss.item())
                self.log("fit loss", loss, on_epoch=True, prog_bar=True)
                self.log("shown", 1.5, prog_bar=True, logger=False)
                return loss

            def validation_step(self, batch, index, dataloader_idx):
                self.log("val", float(dataloader_idx), logger=bool(dataloader_idx))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        loader = torch.utils.data.DataLoader(torch.randn(6, 2), batch_size=2)
        monitor = L.pytorch.callbacks.LearningRateMonitor()
        lit = L.Trainer(max_epochs=2, accelerator="cpu", callbacks=monitor)
        lit.fit(Lit(), loader, [loader, loader])
        expected["owners"] = [type(each).__module__.split(".")[0] for each in lit.callbacks + lit.loggers]
        L.Fabric(accelerator="cpu", loggers=lit.logger).log("woven", torch.tensor(2.0), step=7)

        train, val = SummaryWriter("runs/train"), SummaryWriter("runs/val")
        for step in (10, 20):
            train.add_scalar("top 1", torch.tensor(0.5), step)
            val.add_scalar(tag="top 1", scalar_value=0.25, global_step=step)
        train.add_scalars("a/b", {"x": 1, "y": float("nan")})
        """)
    history = expected["history"]
    logged = [(row["step"], row["loss"]) for row in history if "loss" in row]
    assert found["loss"][:2] == logged
    assert found["eval_loss"] == [(row["step"], row["eval_loss"]) for row in history if "eval_loss" in row]
    assert steps(found["loss"][2:]) == [1, 2, 3, 4]  # the second run is too short to log
    assert expected["losses"][4:] == values(found["loss"][2:])

    assert steps(found["fit loss_step"]) == [1, 2, 3, 4, 5, 6]
    assert expected["step_losses"] == values(found["fit loss_step"])
    assert steps(found["fit loss_epoch"]) == [3, 6]
    assert found["shown"] == [(step, 1.5) for step in range(1, 7)]
    assert found["val/dataloader_idx_0"] == [(3, 0), (6, 0)]
    assert found["val/dataloader_idx_1"] == [(3, 1), (6, 1)]
    assert found["woven"] == [(7, 2)]
    assert set(expected["owners"]) == {"lightning"}

    assert found["train/top 1"] == [(10, 0.5), (20, 0.5)]
    assert found["val/top 1"] == [(10, 0.25), (20, 0.25)]
    assert found["a/b/x"] == [(None, 1)]
    assert math.isnan(found["a/b/y"][0][1])
    assert {name for name in found if not name.endswith("_per_second")} == {
        *("loss", "eval_loss", "train_loss", "grad_norm", "learning_rate"),
        *("fit loss_step", "fit loss_epoch", "shown", "val/dataloader_idx_0", "val/dataloader_idx_1"),
        *("lr-SGD", "woven", "train/top 1", "val/top 1", "a/b/x", "a/b/y"),
    }


def test_keras_xgboost_and_tensorflow_summaries():
    found, expected = run("""
        os.environ["KERAS_BACKEND"] = "tensorflow"
        import keras, numpy as np, tensorflow as tf, xgboost
        from jupyter_dtrain.runtime.libraries.curves import keras as curves

        x, y = np.random.rand(8, 2), np.random.rand(8)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        adding = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(added=2.0))
        curves._SECONDS_APART = 0  # so that every epoch counts as long
        callbacks = [keras.callbacks.TensorBoard(write_graph=False), adding]
        expected = model.fit(x, y, 2, epochs=2, validation_data=(x, y), callbacks=callbacks).history

        for name in ("train", "test"):
            with tf.summary.create_file_writer(f"runs/{name}").as_default():
                tf.summary.scalar("score", len(name), step=3)
                tf.function(lambda: tf.summary.scalar("traced", 1, step=3))()
        tf.summary.scalar("unwritten", 1, step=3)

        data = xgboost.DMatrix(x, y)
        expected["cv"] = xgboost.cv({"nthread": 1}, data, 2, nfold=2, as_pandas=False)["test-rmse-mean"]
        trees = xgboost.XGBRegressor(n_estimators=3, n_jobs=1).fit(x, y, eval_set=[(x, y)])
        expected["trees"] = trees.evals_result()["validation_0"]["rmse"]
        """)
    assert steps(found["loss"]) == [0.5, 0.75, 1, 1.5, 1.75, 2]
    assert expected["loss"] == values(found["loss"][2::3])
    assert found["val_loss"] == list(enumerate(expected["val_loss"], 1))
    assert (found["train/score"], found["test/score"]) == ([(3, 5)], [(3, 4)])
    assert found["test-rmse"] == list(enumerate(expected["cv"]))
    assert found["validation_0-rmse"] == list(enumerate(expected["trees"]))
    assert found["added"] == [(1, 2), (2, 2)]
    assert len(found) == 8  # with "train-rmse"
