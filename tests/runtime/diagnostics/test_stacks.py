"""Tests the stacks of real jobs that hang."""

import json
import os
import signal

import pytest

import jupyter_dtrain as dtrain
from jupyter_dtrain.client import lookup
from jupyter_dtrain.client.stacks import take_stacks
from jupyter_dtrain.errors import Refused
from tests.support.jobs import Gate, command, events, failure_of, kill_follower, submit, until


def places(stacks):
    return {group.who: group.where for group in stacks.groups}


def until_at(handle, expected, headline):
    """A rank may still be on its way there, or be too slow to answer one request."""

    def are_there():
        stacks = take_stacks(handle)
        print(stacks.headline, places(stacks))
        return (places(stacks), stacks.headline) == (expected, headline) and stacks

    until(lambda: handle.snapshot().state == "running")  # the log may be ahead of the follower
    return until(are_there)


@pytest.mark.slow
def test_a_rank_that_misses_an_all_reduce_is_named_in_cells_and_lines(kernel, store):
    kernel.run("import time, torch\ndef load_batch():\n    print('stuck')\n    time.sleep(600)")
    kernel.run(
        "%%dtrain submit --nodes 3 --detach\n"
        "torch.distributed.init_process_group()\n"
        "if torch.distributed.get_rank() == 2:\n"
        "    load_batch()\n"
        "torch.distributed.all_reduce(torch.ones(1))"
    )
    handle = lookup.find(store, *store.ids())
    until(lambda: "stuck" in dtrain.get_job(handle.id).logs())
    expected = {"ranks 0–1": "all_reduce, cell 3 line 5", "rank 2": "load_batch, cell 2 line 4"}
    stacks = until_at(handle, expected, "Rank 2 is the odd one out.")
    assert [group.odd for group in stacks.groups] == [False, True]

    said = until(lambda: "not answer" not in (text := kernel.run("%dtrain stacks --full").stdout) and text)
    assert "ranks 0–1: all_reduce, cell 3 line 5\n" in said
    assert "rank 2: load_batch, cell 2 line 4\n    cell 3 line 4\n        load_batch()\n" in said
    assert "torch/distributed/distributed_c10d.py line" in said
    assert "jupyter_dtrain" not in said
    assert handle.snapshot().state == "running"


def test_ranks_that_hold_the_gil_or_are_suspended_and_none_is_disturbed(project, store, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2-hunter2")
    os.mkfifo(pipe := project.parent / "pipe")
    held = os.open(pipe, os.O_RDWR)
    job = submit(
        f"""
        import ctypes, select, struct, threading
        def wait_in(libc):
            print("waiting")
            assert libc.poll(struct.pack("ihh", pipe, select.POLLIN, 0), 1, -1) == 1  # a signal would end it
        pipe = os.open({str(pipe)!r}, os.O_RDONLY)
        assert threading.active_count() == 1
        if dtrain.rank() == 1:
            wait_in(ctypes.PyDLL(None))
        exec(compile("wait_in(ctypes.CDLL(None))", os.environ["KEY"], "exec"))
        """,
        procs=4,
        secret="KEY",
    )
    handle = lookup.find(store, job.id)
    until(lambda: job.logs().count("waiting") == 4)
    until(lambda: job.state == "running")
    [suspended] = until(lambda: [event["pid"] for event in events(job, "rank") if event["rank"] == 3])
    os.kill(suspended, signal.SIGSTOP)
    expected = {
        "ranks 0, 2": "wait_in, train.py line 5, from train.py line 10",
        "rank 1": "wait_in, train.py line 5, from train.py line 9",
        "rank 3": "is suspended, as by SIGSTOP or a debugger",
    }

    def are_there():
        stacks = json.loads(command("stacks", job.id, "--json").stdout)
        print(found := {group["who"]: group["where"] for group in stacks["groups"]})
        return found == expected and stacks

    stacks = until(are_there)
    assert "*** line 1" in stacks["groups"][0]["frames"]
    assert "hunter2" not in json.dumps(events(job, "stacks"))
    assert until(lambda: handle.snapshot().stacks).reason == "asked"

    os.kill(suspended, signal.SIGCONT)
    os.write(held, b".")
    job.wait()
    os.close(held)
    assert handle.snapshot().stacks is None
    said = command("stacks", job.id).stdout
    assert "has ended. Its last stacks" in said
    assert "rank 1: wait_in, train.py line 5" in said


def test_a_stall_is_reported_until_progress_returns_and_by_a_new_follower(project, store, monkeypatch):
    monkeypatch.setenv("DTRAIN_STALL_LIMIT", "1")
    set_up, go_on = Gate(project), Gate(project)
    job = submit(
        f"""
        def wait():
            {go_on.code}
        if dtrain.rank() == 0:
            wait()
            while True:
                dtrain.log(loss=1)
                time.sleep(0.05)
        """,
        nodes=2,
        setup=f'[ $DTRAIN_NODE = 0 ] || python -c "{set_up.code}"',
    )
    handle = lookup.find(store, job.id)

    def refusal():
        with pytest.raises(Refused, match="is pending") as raised:
            take_stacks(handle)
        return str(raised.value)

    waiting = (
        "rank 0: waits for the other nodes\n  rank 1: has not started, since its node is running --setup"
    )
    until(lambda: waiting in refusal())
    assert handle.snapshot().stacks is None
    set_up.open()

    def names_rank_1():
        stacks = handle.snapshot().stacks
        if not stacks or not places(stacks).get("rank 0", "").endswith("train.py line 3"):
            return None  # a stall of a second may also find it starting up
        return stacks.headline.endswith("Rank 1 is the odd one out: it has finished.") and stacks

    stacks = until(names_rank_1)
    assert stacks.reason == "stalled"
    assert stacks.headline.startswith("No progress for ")
    kill_follower(job.id)
    until(lambda: (later := names_rank_1()) and later.taken_at > stacks.taken_at)
    go_on.open()
    until(lambda: handle.snapshot().stacks is None)
    job.cancel()


def test_a_job_that_times_out_keeps_the_stacks_of_all_nodes(project, store):
    job = submit("time.sleep(600)", nodes=2, procs=2, timeout="10s")  # a node that starts later has no stacks
    assert "timeout" in failure_of(job)
    stacks = take_stacks(lookup.find(store, job.id))
    assert stacks.reason == "timeout"
    assert stacks.headline.startswith("The job ran out of time.")
    assert sorted(event["node"] for event in events(job, "stacks")) == [0, 1]
    for who, where in places(stacks).items():  # a crowded machine may not have started them all by then
        assert where == "sleep, train.py line 2" or "start" in where or "waits" in where, who


@pytest.mark.slow
def test_ranks_that_the_code_starts_itself(project, store):
    job = submit(
        """
        def work(rank):
            import torch.distributed as dist
            dist.init_process_group(rank=rank, world_size=2)
            print("joined, guarded:", "guard" in sys.modules["sitecustomize"].__file__)
            if rank == 0:
                dist.barrier()
            time.sleep(600)
        if __name__ == "__main__":
            import torch.multiprocessing as mp
            if os.fork() == 0:
                work(1)
            mp.spawn(work)
        """
    )
    until(lambda: job.logs().count("joined, guarded: True") == 2)
    expected = {
        "rank 0": "barrier, train.py line 7",
        "node 0": "spawn, train.py line 13",
        "rank 1": "work, train.py line 8",
    }
    until_at(lookup.find(store, job.id), expected, "Rank 1 is the odd one out.")
