"""Tests which failure counts as the cause, by the nodes' answers and a rank's last output."""

import os
import signal
import subprocess
import sys

import pytest

from jupyter_dtrain.runtime.agent.coordinator import Prober
from jupyter_dtrain.runtime.diagnostics.failures import FailureDescriber, explained_by
from jupyter_dtrain.runtime.protocol.events import EventReader, first_cause
from jupyter_dtrain.runtime.system.log_masking import Masker
from tests.support.jobs import Gate, agent_pid, failure_of, processes_of, submit, until

pytestmark = pytest.mark.usefixtures("project")

FRAMES = "".join(f"frame #{number}: c10d::watchdog() + 0x19d (0x7f32 in libc10.so)\n" for number in range(60))
TIMED_OUT = (
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8, OpType=ALLREDUCE, NumelIn=1, "
    "NumelOut=1, Timeout(ms)=600000) ran for 600020 milliseconds before timing out."
)


def watchdog(error):
    return (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  [Rank 0] Process group watchdog thread terminated with exception: {error}\n"
        f"Exception raised from checkTimeout at ProcessGroupNCCL.cpp:632 (most recent call first):\n{FRAMES}"
    )


def abort_with(output):
    """Code that ends as NCCL's watchdog ends a rank: from a thread that Python doesn't know."""
    return (
        f"import ctypes; os.write(2, {output!r}.encode()); libc = ctypes.CDLL(None); "
        "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None); time.sleep(600)"
    )


@pytest.mark.parametrize(
    ("nodes", "frozen", "failure"),
    [
        (3, 1, abort_with(watchdog(TIMED_OUT))),
        (2, 0, "raise RuntimeError('in words that no library has used yet')"),
        (1, 0, "pass"),
    ],
    ids=["watchdog and secondary", "node 0", "alone"],
)
def test_a_frozen_node_is_blamed_and_retried(store, project, monkeypatch, nodes, frozen, failure):
    """The limit is longer than the others take to stop, so the rank's news comes first."""
    monkeypatch.setenv("DTRAIN_HEARTBEAT_LIMIT", "3s" if nodes == 1 else "6s")
    gate = Gate(project)
    code = f"if not os.path.exists({str(project / 'again')!r}):\n    print('up')\n    {gate.code}\n"
    code += "    if dtrain.rank() == 2: raise RuntimeError('Connection closed by peer [10.0.0.2]:4242')\n"
    code += f"    if dtrain.rank() == {1 - frozen}: {failure}\n    time.sleep(600)"
    job = submit(code, nodes=nodes, retries=1)
    until(lambda: job.logs().count("up\n") == nodes)
    os.kill(agent_pid(job, frozen), signal.SIGSTOP)
    (project / "again").touch()
    gate.open()
    errors = set()
    until(lambda: errors.add(job.error) or job.state.finished)
    assert (job.state, errors) == ("succeeded", {None})
    [attempt] = store.folder(job.id).snapshot().attempts
    assert attempt.cause.startswith(f"node {frozen} was lost: its agent was silent")
    losses = [event for event in EventReader(store.folder(job.id).paths.out).read() if "lost" in event]
    assert nodes == 1 or any(event["silent"] for event in losses if event["lost"] == frozen)
    until(lambda: not processes_of(job))


def test_a_collectives_timeout_among_live_nodes_is_not_retried_and_shows_the_late_rank(store):
    job = submit(
        f"if dtrain.rank() == 0: {abort_with(watchdog(TIMED_OUT))}\ntime.sleep(600)", nodes=2, retries=1
    )
    assert failure_of(job).startswith(
        "rank 0 timed out after 600 s, waiting for other ranks in a collective (allreduce) "
        "in train.py, line 2"
    )
    snapshot = store.folder(job.id).snapshot()
    assert not snapshot.attempts
    assert snapshot.stacks.headline == "A collective timed out. Rank 1 is the odd one out."
    assert "train.py line 3" in snapshot.stacks.groups[-1].where


@pytest.mark.parametrize(
    ("output", "secondary", "summary"),
    [
        (watchdog("NCCL error: remote process exited or there was a network error"), True, "remote process"),
        (watchdog("CUDA error: an illegal memory access was encountered"), False, "illegal memory access"),
        ("Connection refused, retrying\n" + watchdog("CUDA error: out of range"), False, "out of range"),
        ("Connection refused, retrying\n" + "step\n" * 20 + "free(): invalid pointer\n", False, "aborted"),
        (
            "F0926 Terminating process because the JAX distributed service detected fatal errors.\n",
            True,
            "aborted",
        ),
        (f"[rank0]:[E ProcessGroupNCCL.cpp:607] {TIMED_OUT}\n{FRAMES}", True, "timed out after 600 s"),
    ],
    ids=["dead peer", "own error", "old warning", "no error", "jax", "no what()"],
)
def test_an_abort_is_judged_by_its_last_lines(output, secondary, summary):
    failure = explained_by(output, {"summary": "aborted"}, 0)
    assert failure["echo"] == secondary and summary in failure["summary"]
    assert "frame #" not in failure.get("traceback", "")


def test_only_an_error_that_a_lost_peer_could_cause_waits_for_a_probe(tmp_path):
    (tmp_path / "manifest.json").write_text('{"labels": {}, "cwd": "."}')
    describer = FailureDescriber(tmp_path, tmp_path, Masker([]))
    wrapped = ValueError("no reply")
    wrapped.__context__ = TimeoutError()
    errors = [ValueError("bad batch"), KeyError(1), RuntimeError("?"), EOFError(), wrapped]
    assert [describer.exception(0, each)["probe"] for each in errors] == [False, False, True, True, True]
    gloo = describer.exception(0, RuntimeError("Timed out waiting 2000ms for recv operation to complete"))
    assert gloo["summary"] == "rank 0 timed out after 2 s, waiting for other ranks in a collective"


def test_a_probe_is_answered_only_by_pongs_that_follow_it():
    sent = []
    prober, nodes = Prober(lambda node, kind, **fields: sent.append((node, kind))), {0, 1, 2}
    for node, kind in [(0, "probe"), (0, "pong"), (1, "pong"), (2, "probe"), (2, "pong"), (0, "pong")]:
        prober.receive(node, kind, nodes)
    prober.note_lost({"lost": 1, "reason": "was silent", "silent": True})
    prober.receive(0, "probe", {0, 2})
    assert [each for each in sent if each[1] != "ping"] == [
        (0, "answered"),
        (2, "unanswered"),
        (0, "unanswered"),
    ]


@pytest.mark.parametrize(
    ("first_life", "lives"), [("os.kill(os.getppid(), 15); time.sleep(600)", 2), ("1 / 0", 1)]
)
def test_a_lone_node_that_was_stopped_from_outside_runs_again_when_restarted(
    store, tmp_path, first_life, lives
):
    job = submit(f"if os.environ.get('LIFE') == '0': {first_life}").wait()
    paths, staged = store.folder(job.id).paths, tmp_path / "bucket"
    statuses = [
        subprocess.run(
            [
                *(sys.executable, paths.bundle / "lib", "agent", "--launch", paths.launch, "--node", "0"),
                *(
                    "--out",
                    tmp_path / f"out-{life}",
                    "--folder",
                    tmp_path / f"node-{life}",
                    "--mirror",
                    staged,
                ),
            ],
            env={**os.environ, "LIFE": str(life)},
        ).returncode
        for life in range(2)
    ]
    events = list(EventReader(staged).read())
    assert first_cause(each for each in events if each["kind"] == "failure")
    assert sum(each.get("state") == "up" for each in events) == lives
    assert statuses == [1, 0 if lives == 2 else 1]
