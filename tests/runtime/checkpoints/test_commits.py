"""Tests which states of the checkpoint folder are committed, and on what evidence."""

import json
import os
import random
import shutil
import signal
import sys
import uuid
from collections import Counter
from dataclasses import dataclass

import pytest

from jupyter_dtrain.runtime.checkpoints import scan
from jupyter_dtrain.runtime.checkpoints.restoring import restore
from tests.support.checkpointing import Job

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="open files and writes are seen only on Linux"
)

EPOCHS = 5
BARRIER = "barrier"


@pytest.fixture(autouse=True)
def _all_writers_are_here(monkeypatch):
    monkeypatch.setattr(scan, "process_ids", lambda: [str(os.getpid())])


@dataclass
class Program:
    """A training loop. Each rank is a generator, which yields wherever it may be overtaken or killed."""

    nodes: int
    procs: int
    writers: str
    layout: str
    evidence: str
    logs_between_files: bool
    in_lockstep: bool

    @classmethod
    def draw(cls, dice):
        writers = dice.choice(["primary", "shards", "shards", "all the same"])
        layouts = ["in place", "renamed", "numbered", "rotated", "emptied"]
        return cls(
            *dice.choice([(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (3, 1)]),
            writers,
            dice.choice(layouts if writers != "all the same" else ["in place", "numbered"]),
            dice.choice(["none", "optimiser", "logs", "one log", "primary logs", "blocks"]),
            logs_between_files=dice.random() < 0.4,
            in_lockstep=writers == "all the same" or dice.random() < 0.6,
        )

    def names(self, rank):
        if self.writers == "shards":
            return [f"model-{rank}", f"optim-{rank}", *["meta"] * (rank == 0)]
        return ["model", "optim", "meta"] if rank == 0 or self.writers == "all the same" else []

    def path(self, name, epoch):
        return f"epoch-{epoch}/{name}" if self.layout in ("numbered", "rotated") else name

    def run(self, job, rank):
        for epoch in range(1, EPOCHS + 1):
            for step in range(3 * epoch, 3 * epoch + 3):
                yield BARRIER if self.in_lockstep else None
                if self.evidence == "optimiser":
                    job.step(rank, step, "optimiser")
                elif self.evidence == "logs" or (self.evidence == "primary logs" and rank == 0):
                    job.step(rank, step)
            if self.evidence == "blocks":
                job.ask(rank, "enter")
            yield from self._save(job, rank, epoch)
            if self.evidence == "blocks":
                job.ask(rank, "leave", raised=False, is_saving=False)
            elif self.evidence == "one log":
                job.step(rank, epoch)

    def _save(self, job, rank, epoch):
        folder = job.node_of(rank).folder
        for name in self.names(rank) if self.layout == "emptied" else ():
            (folder / name).unlink(missing_ok=True)
            yield
        for name in self.names(rank):
            path = folder / self.path(name, epoch)
            draft = path.with_suffix(".tmp") if self.layout == "renamed" else path
            path.parent.mkdir(exist_ok=True)
            with open(draft, "w") as file:
                yield
                print(epoch, end="", file=file, flush=True)
                yield
                print(" whole", end="", file=file)
            yield
            if draft != path:
                draft.replace(path)
                yield
            if self.logs_between_files:
                job.step(rank, epoch, "saved")
                yield
        for name in self.names(rank) if self.layout == "rotated" else ():
            (folder / self.path(name, epoch - 1)).unlink(missing_ok=True)
            yield

    def epoch_of(self, found):
        """Returns the epoch that the loop would resume from, having checked that all its files are there."""
        found = {name: text for name, text in found.items() if not name.endswith(".tmp")}
        if not found:
            return 0
        assert all(text.endswith(" whole") for text in found.values())
        epoch = max(int(text.split()[0]) for text in found.values())
        for rank in range(self.nodes * self.procs):
            for name in self.names(rank):
                assert found.get(self.path(name, epoch)) == f"{epoch} whole"
        return epoch


def run_and_kill(program, job, dice):
    """Returns the epoch that a retry finds.

    On the way it checks the store, as if all nodes were lost.
    """
    running = {rank: program.run(job, rank) for rank in range(program.nodes * program.procs)}
    speeds = {rank: dice.choice([1, 1, 4]) for rank in running}
    waiting, attention = set(), dice.choice([0.1, 0.5, 0.9])
    for _ in range(dice.randrange(len(running) * EPOCHS * 16)):
        if not running:
            break
        if waiting >= running.keys():
            waiting.clear()
        ready = sorted(running.keys() - waiting)
        [rank] = dice.choices(ready, [speeds[each] for each in ready])
        if (wish := next(running[rank], StopIteration)) is StopIteration:
            del running[rank]
            job.end(rank, 0)
        elif wish == BARRIER:
            waiting.add(rank)
        if dice.random() < attention:
            job.node_of(rank).scan()
        while (moves := job.moves()) and dice.random() < 0.8:
            dice.choice(moves)()
        if dice.random() < 0.1:
            program.epoch_of(job.checkpoint())

    survivors, has_failed = list(job.nodes), bool(running)
    if running:
        killed = dice.choice(sorted(running))
        running.pop(killed).close()
        job.end(killed, *dice.choice([(-9, "killed"), (1, "OSError"), (1, "SystemExit")]))
        if dice.random() < 0.3:
            survivors.remove(job.node_of(killed))
    for node in survivors:
        node.scan()
        job.sigterm(node)
    for rank, loop in running.items():
        loop.close()
        job.end(rank, dice.choice([-signal.SIGTERM, 0]))  # by the signal, or by a handler that only exits
    job.finish(survivors, failed=has_failed)
    epoch = program.epoch_of(job.checkpoint())
    assert has_failed or epoch == EPOCHS
    return epoch if has_failed else 0


def test_a_kill_at_any_point_leaves_no_mixture(tmp_path):
    resumed = Counter()
    for seed in range(int(os.environ.get("CHECKPOINT_SEEDS", 120))):
        dice = random.Random(seed)
        program = Program.draw(dice)
        job = Job(tmp_path / "job", program.nodes, program.procs)
        try:
            resumed[program.evidence] += run_and_kill(program, job, dice) > 0
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {program}, found {job.checkpoint()}") from error
        job.close()
        shutil.rmtree(job.root)
    assert min(resumed.values()) >= 3  # never committing would leave no mixture either


@pytest.fixture
def job(tmp_path, request):
    job = Job(tmp_path, *getattr(request, "param", ()))
    yield job
    job.close()


def play(job, script):
    """Runs words such as `1:model=2` (rank 1 writes a file) and `0@7` (rank 0 reports step 7)."""
    for word in script.split():
        if "@" in word:
            job.step(*map(int, word.split("@")))
        else:
            rank, _, write = word.rpartition(":")
            job.write(int(rank or 0), *write.rsplit("=", 1))
        job.settle()
    return " ".join(f"{name}={text}" for name, text in sorted(job.checkpoint().items()))


@pytest.mark.parametrize(
    ("job", "script", "expected"),
    [
        ((1, 1), "m=1 o=1", ""),
        ((1, 1), "m=1 o=1 0@1", ""),
        ((1, 1), "m=1 o=1 0@1 0@1", ""),
        ((1, 1), "m=1 o=1 0@1 0@2", "m=1 o=1"),
        ((1, 1), "0@0 m=1 0@1 o=1 m=2 0@2", "m=1 o=1"),
        ((1, 1), "m=1 o=1 m=2 o=2 m=3", "m=2 o=2"),
        ((1, 1), "config=0 m=1 o=1 m=2 o=2 m=3", "config=0 m=2 o=2"),
        ((1, 1), "m=1 status=a status=b", ""),
        # A file that is written twice in a save, or more often than the others, begins no new one.
        ((1, 1), "m=1 o=1 m=2 o=half o=2 m=3 o=half o=3", "m=2 o=2"),
        ((1, 1), "m=1 o=1 m=half m=2 o=2 m=half m=3", "m=1 o=1"),
        ((1, 1), "log=1 m=1 o=1 log=2 log=3 log=4 m=2 log=5", "log=3 m=1 o=1"),
        ((1, 1), "best=1 m=1 best=2 m=2 m=3 best=4 m=4 m=5 m=6 m=7 m=8", "best=4 m=7"),
        # Reports prove nothing at a point where the earlier saves all went on after them.
        ((1, 1), "m=1 0@1 0@2 o=1 0@3 0@4 m=2 0@5 0@6", "m=1 o=1"),
        ((1, 1), "m=1 0@1 0@2 o=1 0@3 0@4 m=2 0@5 0@6 o=2 0@7 0@8", "m=2 o=2"),
        ((1, 1), "m=1 0@1 0@2 best=1 m=2 m=3 0@3 0@4", "best=1 m=3"),
        # Which numbers are those of saves:
        ((1, 1), "epoch-1/step-1=1 epoch-1/step-2=2", "epoch-1/step-1=1"),
        ((1, 1), "epoch=1-loss=0.5.ckpt=1 epoch=2-loss=0.25.ckpt=2", "epoch=1-loss=0.5.ckpt=1"),
        (
            (1, 1),
            "checkpoint-50/m=1 checkpoint-50/o=1 checkpoint-99/m=2",
            "checkpoint-50/m=1 checkpoint-50/o=1",
        ),
        ((1, 1), "0@1 m-1=1 o-1=1 0@2 m-2=2 o-2=2", "m-1=1 o-1=1"),
        ((1, 1), "0@9 part-0=1 0@10 part-1=1 part-2=1", ""),
        ((1, 2), "0:ckpt-0=1 1:ckpt-1=1", ""),
        # Ranks that never write, or write late:
        ((1, 2), "m=1 o=1 0@1 0@2", ""),
        ((1, 2), "m=1 o=1 0@1 0@2 1@1 1@2", "m=1 o=1"),
        ((1, 2), "m=1 o=1 m=2", "m=1 o=1"),
        ((2, 1), "m=1 o=1 m=2", "m=1 o=1"),
        ((1, 2), "0:m=1 1:m=1", ""),
        ((1, 2), "0:s0=1 1:s1=1 1:s1=2 0:meta=1 0:s0=2", ""),
        ((1, 2), "0:s0=1 1:s1=1 1:s1=2 0:s0=2", "s0=1 s1=1"),
        ((1, 2), "0:m=1 0:o=1 1:o=1 0:m=2 1:m=2", ""),
        *[
            ((nodes, procs), script, expected)
            for nodes, procs in [(1, 2), (2, 1)]
            for script, expected in [
                ("0:s0=1 0@5 0@6 1@3 1@4 0:s0=2 0:s0=3", ""),
                ("0:s0=1 1:s1=1 0:s0=2 1:s1=2 0@5 1@5 0@6 1@6 0:s0=3 0@9 0@10 1@7 1@8", "s0=2 s1=2"),
            ]
        ],
    ],
    indirect=["job"],
)
def test_what_counts_as_evidence(job, script, expected):
    assert play(job, script) == expected


@pytest.mark.parametrize("begins_with", ["index", "data"])
def test_saves_that_are_renamed_folders_of_random_names_are_committed(job, begins_with):
    def write(step):
        for name in (begins_with, "data", "index", "index"):
            play(job, f"{step}.tmp/{uuid.uuid4().hex if name == 'data' else name}={step}")

    folder = job.nodes[0].folder
    for step in (1, 2, 3):
        write(step)
        (folder / f"{step}.tmp").rename(folder / str(step))
        job.settle()
    whole = {str(path.relative_to(folder)) for path in folder.glob("*/*")}
    write(4)
    assert job.checkpoint().keys() == whole


def test_the_agent_of_an_earlier_release_can_read_what_its_retry_starts_with(job, tmp_path):
    play(job, "m=1 0@1 0@2")
    shutil.copytree(job.store, tmp_path / "out" / "checkpoints")
    assert restore(tmp_path / "out", tmp_path / "packed")
    known = {"time", "changed", "kept", "deleted", "nodes", "resumed", "ending", "unsealed"}
    assert json.loads((tmp_path / "packed" / "index.json").read_text()).keys() == known


def test_a_step_counts_only_while_its_rank_waits(job):
    job.write(0, "m", 1)
    for step in (1, 2):
        job.step(0, step, deadline=0)
    assert play(job, "") == play(job, "0@3") == ""


@pytest.mark.parametrize("job", [(1, 2), (2, 1)], indirect=True)
def test_a_block_that_raises_stays_uncommitted_until_another_has_ended(job):
    def block(epoch, raises):
        for rank in (0, 1):
            job.ask(rank, "enter")
            job.write(rank, "ab"[rank], epoch)
            job.ask(rank, "leave", raised=raises and rank == 1, is_saving=False)

    block(1, raises=False)
    assert play(job, "0@0") == "a=1 b=1"
    block(2, raises=True)
    assert play(job, "0@1 1@1 0@2 1@2") == "a=1 b=1"
    block(3, raises=False)
    assert play(job, "0@3") == "a=3 b=3"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("m=1 o=1 m=2", "o=2", "m=2 o=2"),  # the handler sets a flag
        ("m=1 o=1 m=2", "m=3 o=3", "m=3 o=3"),
        ("m=1 o=1 m=2", "", "m=1 o=1"),
        ("m=1 o=1 m=2", "urgent=2", "m=1 o=1"),
        ("m=1 best=1 0@1 0@2", "m=2", "best=1 m=2"),
    ],
)
def test_what_a_handler_of_sigterm_leaves(job, before, after, expected):
    play(job, before)
    job.sigterm(job.nodes[0])
    play(job, after)
    job.end(0, 0)
    job.finish()
    assert play(job, "") == expected


@pytest.mark.parametrize("job", [(2, 1)], indirect=True)
def test_one_nodes_clean_end_commits_nothing_if_another_fails(job):
    play(job, "0:model=1")
    job.end(0, 0)
    job.finish(job.nodes[:1], failed=False)

    job.end(1, -9, "killed")
    job.finish(job.nodes[1:])
    assert job.checkpoint() == {}
