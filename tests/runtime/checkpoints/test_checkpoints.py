"""Tests what real agents commit, however their ranks end."""

import os
import signal

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.runtime.checkpoints import store as parts
from jupyter_dtrain.runtime.checkpoints.records import unpack
from jupyter_dtrain.runtime.checkpoints.restoring import restore
from jupyter_dtrain.runtime.system.files import files_under
from jupyter_dtrain.store.store import JobStore
from tests.support.jobs import agent_pid, failure_of, submit, until

HERE = "import shutil, signal; here = dtrain.checkpoint_dir()\n"


pytestmark = pytest.mark.usefixtures("project")


def run(*lines, **flags):
    return submit(HERE + "\n".join(lines), framework="none", **flags)


def out_of(job):
    return JobStore().folder(job.id).paths.out


def committed(job):
    newest = next(parts.CheckpointStore.at(out_of(job) / "checkpoints").checkpoints(), None)
    return sorted(newest.entries) if newest else []


def texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in files_under(folder)}


@pytest.fixture
def restored(tmp_path):
    def restored(job):
        paths = JobStore().folder(job.id).paths
        restore(paths.out, tmp_path / "packed", paths.bundle / "checkpoints")
        unpack(tmp_path / "packed", tmp_path / job.id)
        return texts(tmp_path / job.id)

    return restored


@pytest.mark.parametrize(
    ("end", "remains"),
    [("os.kill(os.getpid(), 9)", "checkpoints/last.incomplete"), ("1 / 0", "checkpoints/last.node0")],
)
def test_a_block_that_is_cut_short_is_never_committed(end, remains, restored):
    job = run(
        "with dtrain.checkpoint() as folder: (folder / 'last').write_text('whole')",
        "with dtrain.checkpoint(), open(here / 'last', 'w') as file:",
        f"    file.write('ha'); file.flush(); dtrain.log(1, x=1); dtrain.log(2, x=1); {end}",
    )
    failure_of(job)
    assert restored(job) == {"last": "whole"}
    assert texts(job.download("got")) == {"checkpoints/last": "whole", remains: "ha"}


def test_a_retry_starts_from_the_last_whole_save_and_keeps_the_half_one():
    job = run(
        "if found := [path.read_text() for path in here.iterdir()]: print('found', *found); sys.exit()",
        "journal = open(here / 'journal', 'a')",
        "for epoch in '12':",
        "    (here / 'model').write_text(epoch); dtrain.log(int(epoch), saved=1)",
        "    if epoch == '2': time.sleep(0.5); os.kill(os.getpid(), 9)",
        "    (here / 'optim').write_text(epoch)",
        "    for step in range(100):",
        "        dtrain.log(step, loss=1); print(step, file=journal, flush=True); time.sleep(0.01)",
        retries=1,
    ).wait()
    assert "found 1 1\n" in job.logs()
    assert texts(job.download("got"))["attempt-1/checkpoints/model.incomplete"] == "2"


def test_a_job_that_only_saves_is_committed_in_bounded_space(restored):
    job = run(
        "for step in range(10**6):",
        "    for name in ('model', 'optim'): (here / name).write_text(f'{step:9}' * 999)",
        "    time.sleep(0.1)",
    )
    node_store, seen = out_of(job) / "checkpoints" / "0-0", set()
    until(lambda: seen.update(node_store.glob("[0-9]*.json")) or len(seen) > 4)
    os.kill(agent_pid(job), signal.SIGSTOP)
    kept = [*(node_store / "files").iterdir(), *JobStore().folder(job.id).path.rglob("candidates/*")]
    os.kill(agent_pid(job), signal.SIGKILL)
    failure_of(job)
    assert len(kept) <= 10
    found = restored(job)
    assert found == dict.fromkeys(["model", "optim"], found["model"][:9] * 999)


@pytest.mark.parametrize("shape", [{"nodes": 2}, {"procs": 2}], ids=str)
def test_a_rank_waits_before_it_overwrites_a_save_that_another_has_yet_to_end(shape, restored):
    job = run(
        "for epoch in range(3):",
        "    time.sleep(0.2 * dtrain.rank())",
        "    with dtrain.checkpoint(), dtrain.checkpoint() as folder:",
        "        (folder / 'ab'[dtrain.rank()]).write_text(str(epoch))",
        "    if epoch == dtrain.rank() == 1: os.kill(os.getppid(), 9); time.sleep(600)",
        **shape,
    )
    failure_of(job)
    assert restored(job) == {"a": "1", "b": "1"}


def test_steps_prove_nothing_while_a_thread_saves(restored):
    job = run(
        "import threading",
        "def save(): (here / 'model').write_text('1'); time.sleep(600)",
        "threading.Thread(target=save).start()",
        "for step in range(50): dtrain.log(step, loss=1); time.sleep(0.01)",
        "os.kill(os.getpid(), 9)",
    )
    failure_of(job)
    assert restored(job) == {}


@pytest.mark.slow
def test_the_batches_of_keras_commit_its_numbered_files():
    job = run(
        "import keras, numpy",
        "model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])",
        "model.compile('sgd', 'mse')",
        "def end(epoch, logs): epoch == 2 and os.kill(os.getpid(), 9)",
        "def begin(batch, logs): time.sleep(0.02)",
        "pause = keras.callbacks.LambdaCallback(on_epoch_end=end, on_train_batch_begin=begin)",
        "save = keras.callbacks.ModelCheckpoint(here / 'cp-{epoch}.weights.h5', save_weights_only=True)",
        "model.fit(*numpy.ones((2, 50, 1)), batch_size=1, epochs=3, verbose=0, callbacks=[pause, save])",
    )
    assert "SIGKILL" in str(failure_of(job))
    assert committed(job) == ["cp-1.weights.h5", "cp-2.weights.h5"]


def test_a_block_outside_a_job_only_yields_the_folder():
    with pytest.raises(ZeroDivisionError), dtrain.checkpoint() as folder:
        (folder / "last").write_text("kept")
        raise ZeroDivisionError
    assert (dtrain.checkpoint_dir() / "last").read_text() == "kept"


def test_a_resumed_job_finds_all_nodes_files_as_they_were(restored):
    first = run(
        "me = dtrain.rank(); (here / 'epoch').mkdir()",
        "for name in (f'epoch/shard-{me}', 'same', 'old', 'stays'): (here / name).write_text(f'by {me}')",
        "os.utime(here / 'stays', (5, 5)); (here / 'latest').symlink_to(here / 'stays')",
        nodes=2,
    ).wait()
    assert "checkpoints/same.node1" in first.artifacts()
    second = run(
        "assert (here / 'stays').stat().st_mtime == 5 and os.readlink(here / 'latest') == 'stays'",
        "assert sorted(os.listdir(here / 'epoch')) == ['shard-0', 'shard-1']",
        "if dtrain.rank(): (here / 'old').unlink(); (here / 'same').write_text('anew')",
        nodes=2,
        resume=first,
    ).wait()
    shards = {"epoch/shard-0": "by 0", "epoch/shard-1": "by 1"}
    expected = {**shards, "same": "anew", "stays": "by 0", "latest": "by 0"}
    assert texts(second.download("got") / "checkpoints") == restored(second) == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_what_is_saved_on_sigterm_is_committed_though_a_peer_has_gone(number, monkeypatch, restored):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "60")
    job = run(
        "def save(*_): (here / 'last').write_text('in time'); sys.exit(1)",
        "if not dtrain.rank(): signal.signal(signal.SIGTERM, save)",
        "print('up'); time.sleep(600)",
        nodes=2,
        procs=2,
    )
    until(lambda: job.logs().count("up") == 4)
    os.kill(agent_pid(job, 1), number)
    failure_of(job)
    assert restored(job) == {"last": "in time"}


@pytest.mark.parametrize(
    "save",
    [
        "with open(here / 'last', 'w') as file: file.write('ha'); print('saving'); time.sleep(600)",
        "(here / 'first-of-two').write_text('whole'); print('saving'); time.sleep(600)",
    ],
    ids=["within a file", "between two files"],
)
def test_a_handler_that_only_exits_gets_no_half_of_a_save_committed(save, monkeypatch, restored):
    earlier = run("(here / 'last').write_text('whole')").wait()
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "4")
    job = run("signal.signal(signal.SIGTERM, lambda *_: sys.exit())", save, resume=earlier)
    until(lambda: "saving" in job.logs())
    os.kill(agent_pid(job), signal.SIGTERM)
    failure_of(job)
    assert restored(job) == {"last": "whole"}


def test_a_shard_is_not_committed_without_the_others(monkeypatch, restored):
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "60")
    job = run(
        "mine = here / str(dtrain.rank())",
        "signal.signal(signal.SIGTERM, lambda *_: (mine.write_text('later'), sys.exit()))",
        "with dtrain.checkpoint(): mine.write_text('early')",
        "time.sleep(600)",
        nodes=2,
    )
    until(lambda: committed(job) == ["0", "1"])
    os.kill(agent_pid(job, 0), signal.SIGKILL)
    failure_of(job)
    assert restored(job) == {"0": "early", "1": "early"}


def test_a_job_without_checkpoints_leaves_none():
    job = run("pass", nodes=2).wait()
    assert not (out_of(job) / "checkpoints").exists()


TRAINING = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
last, first = dtrain.checkpoint_dir() / "last.pt", 0
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

def train(steps):
    for step in steps:
        batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        optimiser.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimiser.step()

if not last.exists():
    start = {name: value.clone() for name, value in model.state_dict().items()}
    train(range(9))
    print("weights", model.module.weight.tolist())  # undisturbed
    model.load_state_dict(start)
    optimiser.state.clear()
else:
    saved = torch.load(last)
    model.load_state_dict(saved["model"])
    optimiser.load_state_dict(saved["optimiser"])
    first = saved["step"]
print("from", first)
train(range(first, first + 3))
if first == 6:
    print("weights", model.module.weight.tolist())
else:
    if dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
        torch.save({**state, "step": first + 3}, last)
    while dist.get_rank() or not os.path.exists(f"{sys.argv[1]}/{first}"):
        train([0])  # the only sign that the save is over
        time.sleep(0.02)
    if first:
        os.kill(os.getppid(), 9)
    else:
        with open(last, "wb") as file:
            file.write(b"PK"); file.flush()
            os.kill(os.getpid(), 9)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_training_that_is_killed_twice_ends_with_the_same_weights(tmp_path):
    job = submit(TRAINING, str(tmp_path), nodes=2, retries=2)
    for attempt, step in enumerate((0, 3)):
        store = out_of(job) / "checkpoints"
        until(lambda: any(each.attempt == attempt for each in parts.CheckpointStore.at(store).checkpoints()))  # noqa: B023
        (tmp_path / str(step)).touch()
    lines = job.wait().logs().splitlines()
    assert sorted(line[-1] for line in lines if "] from " in line) == list("003366")
    weights = [line.partition("weights ")[2] for line in lines if "weights " in line]
    assert weights == weights[:1] * 4
