import os
import shutil
import subprocess
import sys

import pytest

from jupyter_dtrain.client import lookup
from jupyter_dtrain.client.stacks import take_stacks
from jupyter_dtrain.errors import Refused
from jupyter_dtrain.runtime.agent.usage import UsageSampler
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from jupyter_dtrain.runtime.system import machine
from jupyter_dtrain.runtime.system.gpus import Gpus
from jupyter_dtrain.status.usage import UsageMeter
from tests.standins.nvidia_smi import NvidiaSmi
from tests.support.jobs import Gate, events, submit, until

MIB = 1 << 20


@pytest.fixture
def smi(tmp_path, monkeypatch):
    return NvidiaSmi(tmp_path / "bin", monkeypatch)


def test_each_node_reports_its_own_processes_and_gpus(project, store, smi, monkeypatch):
    monkeypatch.setenv("DTRAIN_USAGE_INTERVAL", "0.3")
    smi.show((80, 990), (20, 100), (100, 500))
    gate = Gate(project)
    job = submit(
        f"""
        if dtrain.rank() == 0 and os.fork() == 0:
            held = b"x" * (200 << 20)
            while time.process_time() < 2: pass
            print("burnt")
        {gate.code}
        if dtrain.rank() == 0:
            try: os.wait()
            except ChildProcessError: pass
        """,
        nodes=2,
        accelerator="gpu:1",
    )
    handle = lookup.find(store, job.id)
    until(lambda: "burnt" in job.logs())
    usage = until(
        lambda: len((now := handle.snapshot().usage).nodes) == 2 and now.nodes[0].memory > 200 * MIB and now
    )
    first, second = usage.nodes
    assert second.memory < 100 * MIB < second.memory_limit
    assert (first.gpus, first.gpu_load, first.gpu_memory, first.gpu_memory_limit) == (
        1,
        0.8,
        990 * MIB,
        1000 * MIB,
    )
    assert (second.gpus, second.gpu_load, second.gpu_memory) == (1, 0.2, 100 * MIB)
    assert [hint.split(".")[0] for hint in usage.hints] == ["The GPU memory of node 0 is near its limit"]

    gate.open()
    job.wait()
    usage = handle.snapshot().usage
    assert usage.gpu_hours == usage.node_hours > 0
    assert usage.nodes[0].memory > 200 * MIB
    up = {each["node"]: each["time"] for each in events(job, "node") if each["state"] == "up"}
    lived = {each["node"]: each["time"] - up[each["node"]] for each in events(job, "usage")}
    assert usage.node_hours * 3600 >= sum(lived.values()) - 0.001
    # Each node also pays for its own readings, and one may have started later.
    assert 1.2 < usage.nodes[0].cpu * lived[0] - usage.nodes[1].cpu * lived[1] < 3.2


def test_a_process_that_is_reaped_during_a_reading_counts_once(monkeypatch):
    child = subprocess.Popen([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"])
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    load = UsageSampler()
    before = load.read()["cpu_seconds"]

    def read_and_reap(pid, read=machine.process_status):
        status = read(pid)
        if pid == child.pid:
            child.wait()
        return status

    monkeypatch.setattr(machine, "process_status", read_and_reap)
    assert load.read(search=False)["cpu_seconds"] - before < 0.4


def test_a_short_job_has_a_last_reading_and_no_stacks(project, store):
    job = submit("held = b'x' * (100 << 20)")
    job.wait()
    handle = lookup.find(store, job.id)
    (node,) = handle.snapshot().usage.nodes
    assert node.cpu > 0
    assert 100 * MIB < node.memory < 200 * MIB
    with pytest.raises(Refused, match=r"has ended \(succeeded\), and no stacks"):
        take_stacks(handle)


@pytest.mark.parametrize(
    ("visible", "loads"), [(None, [0.5, None]), ("1", [None]), ("GPU-aa", [0.5]), ("", []), ("-1", [])]
)
def test_only_visible_gpus_are_read(smi, visible, loads):
    smi.show((50, 1), ("[N/A]", "[N/A]"))
    env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert [gpu["load"] for gpu in Gpus(env).read()] == loads


@pytest.mark.gpu
def test_a_real_gpu_is_read():
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs a GPU")
    gpu = Gpus({}).read()[0]
    assert gpu["id"].startswith("GPU-")
    assert 0 <= gpu["load"] <= 1
    assert 0 <= gpu["memory"] <= gpu["limit"]


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/pod/job\n", "pod", ("memory.max", "memory.current", "")),
        (
            "4:memory:/docker/1\n0::/\n",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_a_cgroup_above_may_limit_memory_and_its_cache_is_free(tmp_path, membership, folder, files):
    limit, usage, prefix = files
    (tmp_path / folder).mkdir()
    for name, text in {limit: "1000", usage: "900", "memory.stat": f"{prefix}inactive_file 600\n"}.items():
        (tmp_path / folder / name).write_text(text)
    assert list(machine._memory_of_cgroups(membership, tmp_path)) == [(1000, 300)]


class Readings:
    def __init__(self, nodes):
        self.meter, self.time, self.attempt = UsageMeter(Launch("job", "torch", (Node(),) * nodes)), 0, 0

    def emit(self, node, kind, **fields):
        self.meter.add({"time": self.time, "attempt": self.attempt, "node": node, "kind": kind, **fields})

    def read(self, node, *gpus, busy=0, memory=10):
        listed = [
            {"id": f"{node}-{index}", "load": load, "memory": used, "limit": 100}
            for index, (load, used) in enumerate(gpus)
        ]
        figures = {"memory": memory, "memory_limit": 100, "memory_free": 100 - memory}
        self.emit(node, "usage", cores=4, cpu_seconds=busy * self.time, gpus=listed, **figures)
        return self.meter.usage(finished=False)


@pytest.mark.parametrize(
    ("gpus", "busy", "hint"),
    [
        ([(0, 0)], 1, "Move the model"),
        ([(1, 50), (0, 0)], 1, "--procs"),
        ([(0.05, 50)], 4, "all cores are busy"),
        ([(0, 50)], 0, "may be waiting"),
    ],
)
def test_idle_gpus_get_a_cause_but_not_during_start_up(gpus, busy, hint):
    job = Readings(1)
    job.emit(0, "node", state="up")
    for job.time in range(10, 1000, 10):
        assert not job.read(0, *gpus, busy=busy).hints
    job.emit(0, "rank", rank=0, state="running")
    hints = [job.read(0, *gpus, busy=busy).hints for job.time in range(1000, 1300, 10)]
    assert not any(hints[:-1])
    assert hint in hints[-1][0]
    assert not job.read(0, *[(1, 50)] * len(gpus)).hints


def test_hours_of_all_attempts_and_one_change_a_round():
    job, changes = Readings(64), set()
    for job.attempt, start in enumerate((0, 10_000)):
        job.time = start
        for node in range(64):
            job.emit(node, "node", state="up")
        for job.time in (start + 1800, start + 3600):  # then they are lost
            changes |= {job.read(node, (1, 50), (1, 50), memory=95 if node < 3 else 10) for node in range(64)}
    usage = job.meter.usage(finished=True)
    assert (usage.node_hours, usage.gpu_hours) == (128, 256)
    assert len(changes) == 1 + 4
    assert usage.hints[0].startswith("The memory of nodes 0–2 came near its limit.")
