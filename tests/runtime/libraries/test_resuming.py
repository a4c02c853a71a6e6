"""`Trainer` and Lightning go on from their own checkpoints. An undisturbed run is the oracle."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

from jupyter_dtrain.runtime.frameworks import safe_points
from jupyter_dtrain.runtime.protocol.rank_channel import RANKS_STOPPING, beside_channel
from tests.support.jobs import submit

pytestmark = pytest.mark.slow


class Killed(BaseException):
    pass


class Attempts:
    """Runs code as the only rank of a job, each time in new folders that have only the checkpoint."""

    def __init__(self, root, monkeypatch):
        self._root, self._patch, self._count = root, monkeypatch, 0
        self._checkpoints = root / "none"
        monkeypatch.setattr(safe_points._steps, "process", os.getpid())

    def run(self, code, *, job="a", retries=1, fresh=False, **options):
        """Returns the code's result and the files in its folder, or None if it is killed."""
        self._count += 1
        folder = self._root / f"attempt-{self._count}"
        (folder / "work").mkdir(parents=True)
        (folder / "channel").touch()
        if self._checkpoints.exists() and not fresh:
            shutil.copytree(self._checkpoints, folder / "output/checkpoints", symlinks=True)
        self._checkpoints = folder / "output/checkpoints"
        self._patch.chdir(folder / "work")
        variables = {"CHANNEL": folder / "channel", "OUTPUT_DIR": folder / "output", "JOB_ID": job}
        for name, value in {
            **variables,
            "JOB_RETRIES": retries,
            "RANK": 0,
            "NODE": 0,
            "WORLD_SIZE": 1,
        }.items():
            self._patch.setenv(f"DTRAIN_{name}", str(value))
        self.steps = []
        try:
            result = code(self.steps, **options)
        except Killed:
            return None
        return result, sorted(
            str(path) for path in Path().rglob("*") if path.is_file() and "tfevents" not in path.name
        )


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    return Attempts(tmp_path, monkeypatch)


@pytest.fixture
def adapted(monkeypatch):
    """Adapts the libraries in this process, until the test ends."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # each training collects, which takes most of its time
    from jupyter_dtrain.runtime.libraries.resuming import lightning, trainer

    library = importlib.import_module("transformers.trainer")
    packages = [importlib.import_module(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    classes = [library.Trainer, library.CallbackHandler, library.TrainerState]
    for each in packages:
        connector = each.trainer.connectors.checkpoint_connector._CheckpointConnector
        classes += [each.Trainer, each.callbacks.ModelCheckpoint, each.loops._FitLoop, connector]
    before = [(cls, name, value) for cls in classes for name, value in vars(cls).items()]
    trainer.adapt(library)
    for each in packages:
        lightning.adapt(each)
    yield
    for cls, name, value in before:
        if vars(cls)[name] is not value:
            setattr(cls, name, value)


def rows(seed):
    import torch

    x = torch.randn(16, 3, generator=torch.Generator().manual_seed(seed))
    return [{"x": each, "labels": each.sum() * (-1) ** (seed > 9)} for each in x]


def layers():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))


def weights(model):
    return [each.tolist() for each in model.parameters()]


def trainer_folds(
    steps,
    kill_at=None,
    folds=(0, 1),
    folder="out",
    patience=None,
    stop_at=None,
    first_seed=0,
    given=None,
    **arguments,
):
    """Trains a model on each fold, all in one folder. A step is noted as (fold, number)."""
    import torch
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def forward(self, x, labels):
            return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append((fold, state.global_step))
            if steps[-1] == kill_at:
                raise Killed
            if steps[-1] == stop_at:  # as on SIGTERM
                beside_channel(RANKS_STOPPING).touch()
                control.should_save = control.should_training_stop = True

        def on_save(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "note.txt").touch()

    results = []
    arguments = {"max_steps": 10, "save_steps": 3, "learning_rate": 0.05, **arguments}
    for fold in folds:
        torch.manual_seed(first_seed + fold)
        args = transformers.TrainingArguments(
            os.path.abspath(folder), per_device_train_batch_size=4, use_cpu=True, report_to=[], **arguments
        )
        callbacks = [Watch(), *([transformers.EarlyStoppingCallback(patience)] if patience else [])]
        trainer = transformers.Trainer(
            Model(), args, train_dataset=rows(fold), eval_dataset=rows(10), callbacks=callbacks
        )
        output = trainer.train(given)
        best = trainer.state.best_model_checkpoint
        loss = output.training_loss if fold == 0 else None  # it covers only the steps since a resume
        results.append(
            (weights(trainer.model), output.global_step, loss, best and os.path.relpath(best), torch.rand(1))
        )
    return results


BEST = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "save_total_limit": 1}


@pytest.mark.usefixtures("adapted")
class TestTrainer:
    @pytest.mark.parametrize(
        ("options", "last"),
        [({}, 10), (BEST, 10), ({**BEST, "patience": 2, "max_steps": 30}, 9)],
        ids=["plain", "best", "stopped-early"],
    )
    def test_each_fold_goes_on_from_its_own_checkpoint(self, attempts, options, last):
        expected = attempts.run(trainer_folds, **options)
        attempts.run(trainer_folds, fresh=True, kill_at=(1, 8), **options)
        result = attempts.run(trainer_folds, **options)
        assert attempts.steps == [(1, step) for step in range(7, last + 1)]
        assert result[0] == expected[0]
        assert options or result[1] == expected[1]

    def test_a_fold_that_the_code_skips_is_not_taken_for_the_next(self, attempts):
        attempts.run(trainer_folds, kill_at=(1, 1))
        attempts.run(trainer_folds, folds=[1], kill_at=(1, 5))
        assert attempts.steps[0] == (1, 1)
        attempts.run(trainer_folds)
        assert attempts.steps[0] == (1, 4)

    @pytest.mark.parametrize("has_own_files", [False, True])
    def test_other_first_weights_matter_if_the_code_may_skip_a_training(self, attempts, has_own_files):
        attempts.run(trainer_folds, folds=[0])
        if has_own_files:
            Path("../output/checkpoints/done").touch()
        attempts.run(trainer_folds, folds=[0], first_seed=5)
        assert bool(attempts.steps) == has_own_files

    def test_the_codes_own_checkpoint_is_only_where_it_starts(self, attempts):
        attempts.run(trainer_folds, folds=[0])
        first, second = (os.path.abspath(f"out/checkpoint-{step}") for step in (3, 9))
        attempts.run(trainer_folds, fresh=True, given=first, kill_at=(0, 8))
        assert attempts.steps[0] == (0, 4)
        attempts.run(trainer_folds, given=first, kill_at=(0, 8))
        assert attempts.steps[0] == (0, 7)
        attempts.run(trainer_folds, job="b", folds=[0], given=second)
        assert attempts.steps == [(0, 10)]

    def test_a_training_that_sigterm_stopped_is_not_over(self, attempts):
        attempts.run(trainer_folds, stop_at=(0, 4))
        attempts.run(trainer_folds)
        assert attempts.steps[0] == (0, 5) and (1, 1) in attempts.steps

    def test_only_resume_goes_on_with_other_settings(self, attempts, capsys):
        attempts.run(trainer_folds, folds=[0], retries=0)
        _, files = attempts.run(trainer_folds, folds=[0], job="b", max_steps=11, folder="more")
        assert attempts.steps == [(0, 11)]
        assert {name.split("/")[1] for name in files} == {"checkpoint-10", "checkpoint-11"}
        attempts.run(trainer_folds, folds=[0], job="b", max_steps=11, folder="more", learning_rate=0.1)
        assert len(attempts.steps) == 11 and "starts over" in capsys.readouterr().err

    @pytest.mark.parametrize(("retries", "first"), [(0, 1), (1, 7)])
    def test_only_a_job_without_retries_skips_saves_that_are_slow_to_keep(
        self, attempts, monkeypatch, retries, first
    ):
        monkeypatch.setattr("jupyter_dtrain.runtime.libraries.resuming.training._FREE_SECONDS", -1000)
        attempts.run(trainer_folds, kill_at=(0, 8), retries=retries)
        attempts.run(trainer_folds, folds=[0], job="b")
        assert attempts.steps[0] == (0, first)

    def test_weights_alone_are_not_kept(self, attempts):
        attempts.run(trainer_folds, kill_at=(0, 8), save_only_model=True)
        assert not Path("../output").exists()


def lightning_stages(steps, kill_at=None, package="lightning.pytorch", callbacks=lambda pl: [], **arguments):
    """Trains one model with two trainers in turn. An epoch is noted as (stage, number)."""
    import torch

    pl = importlib.import_module(package)
    environments = importlib.import_module(f"{package}.plugins.environments")

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def training_step(self, batch):
            return (self.layers(batch["x"])[:, 0] - batch["labels"]).square().mean()

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def on_train_epoch_start(self):
            steps.append((stage, self.current_epoch))
            if steps[-1] == kill_at:
                raise Killed

        def on_train_end(self):
            self.layers[0].bias.data += 1

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    torch.manual_seed(0)
    model, results = Model(), []
    for stage in (0, 1):  # noqa: B007
        options = {
            "accelerator": "cpu",
            "logger": pl.loggers.CSVLogger("."),
            "enable_progress_bar": False,
            **arguments,
        }
        options["plugins"] = environments.LightningEnvironment()  # or it starts MPI, to look for it
        trainer = pl.Trainer(max_epochs=4, callbacks=callbacks(pl), **options)
        loaders = (torch.utils.data.DataLoader(rows(seed), 4, shuffle=not seed) for seed in (0, 10))
        trainer.fit(model, *loaders)
        best = [os.path.relpath(each.best_model_path) for each in trainer.checkpoint_callbacks]
        table = Path(trainer.log_dir, "metrics.csv").read_text()
        results.append(
            (
                weights(model),
                trainer.current_epoch,
                dict(trainer.callback_metrics),
                best,
                table,
                trainer.ckpt_path,
            )
        )
    return results


def best_and_last(pl):
    best = pl.callbacks.ModelCheckpoint(monitor="loss", mode="max", filename="best", save_weights_only=True)
    return [pl.callbacks.ModelCheckpoint(save_last="link"), best]


def early_stopping(pl):
    return [pl.callbacks.EarlyStopping("loss", patience=2, min_delta=100)]


@pytest.mark.usefixtures("adapted")
@pytest.mark.filterwarnings("ignore")
class TestLightning:
    @pytest.mark.parametrize(
        ("options", "epochs"),
        [
            ({"package": "pytorch_lightning"}, [2, 3]),
            ({"callbacks": best_and_last}, [2, 3]),
            ({"callbacks": early_stopping}, [2]),
        ],
        ids=["plain", "best", "stopped-early"],
    )
    def test_each_stage_goes_on_from_its_own_checkpoint(self, attempts, options, epochs):
        expected = attempts.run(lightning_stages, **options)
        attempts.run(lightning_stages, fresh=True, kill_at=(1, 2), **options)
        assert attempts.run(lightning_stages, **options) == expected
        assert attempts.steps == [(1, epoch) for epoch in epochs]

    def test_a_checkpoint_within_an_epoch_is_resumed(self, attempts):
        def every_third_step(pl):
            return [pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=3)]

        attempts.run(lightning_stages, kill_at=(1, 2), callbacks=every_third_step)
        attempts.run(lightning_stages, callbacks=every_third_step)
        assert attempts.steps == [(1, 2), (1, 3)]

    @pytest.mark.gpu
    def test_dropout_on_a_gpu_goes_on_from_its_generators_state(self, attempts):
        if not importlib.import_module("torch").cuda.is_available():
            pytest.skip("needs a GPU")
        options = {"accelerator": "gpu", "devices": 1}
        expected, _ = attempts.run(lightning_stages, **options)
        attempts.run(lightning_stages, fresh=True, kill_at=(1, 2), **options)
        resumed, _ = attempts.run(lightning_stages, **options)
        assert resumed[1][0] == expected[1][0]

    def test_weights_alone_are_not_kept(self, attempts):
        attempts.run(lightning_stages, kill_at=(0, 2), callbacks=lambda pl: best_and_last(pl)[1:])
        assert not Path("../output").exists()


def test_two_nodes_resume_from_the_save_before_the_one_that_a_kill_cut_short(project, store):
    job = submit(
        """
        sys.modules.update(peft=None, datasets=None)  # `Trainer` would import them, which is slow
        import gc, torch, transformers

        gc.collect = lambda: 0

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
            def forward(self, x):
                return {"loss": (self.layers(x) - 1).square().mean()}

        class Dying(transformers.Trainer):
            def _save_rng_state(self, folder):
                if folder == "out/checkpoint-6" and dtrain.rank() == 1 and 1 in steps:
                    os.kill(os.getpid(), 9)
                super()._save_rng_state(folder)
            def training_step(self, *args):
                steps.append(self.state.global_step + 1)
                return super().training_step(*args)

        steps, weights = [], []
        for folder in ("undisturbed", "out"):
            torch.manual_seed(0)
            rows = [{"x": x} for x in torch.randn(20, 3)]
            args = transformers.TrainingArguments(
                folder, max_steps=8, save_steps=2, save_total_limit=3, per_device_train_batch_size=2,
                use_cpu=True, ddp_backend="gloo", report_to=[],
            )
            (trainer := Dying(Model(), args, train_dataset=rows)).train()
            weights.append([each.tolist() for each in trainer.model.parameters()])
        """,
        nodes=2,
        retries=1,
        pull="steps,weights",
    )
    assert job.result("steps") == [5, 6, 7, 8]
    undisturbed, resumed = job.result("weights")
    assert resumed == undisturbed
    assert store.folder(job.id).snapshot().attempts[0].resumed_from
    names = job.artifacts()
    folders = {name.rpartition("/")[0] for name in names} - {"attempt-1/out/checkpoint-6"}
    assert folders == {
        *(f"{folder}/checkpoint-{step}" for folder in ("undisturbed", "out") for step in (4, 6, 8)),
        "attempt-1/out/checkpoint-2",
    }
    assert "out/checkpoint-4/rng_state_1.pth" in names
