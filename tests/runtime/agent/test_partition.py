"""Tests a network partition between two agents, each in its own network namespace."""

import sys

import pytest

from tests.support.hosts import Network
from tests.support.jobs import events, submit, until, write

CODE = """
import signal
last = dtrain.checkpoint_dir() / "last"
def save(*_):
    if dtrain.is_primary():
        last.write_text("in time")
    sys.exit()
if last.exists():
    print("found", last.read_text())
else:
    signal.signal(signal.SIGTERM, save)
    print("ready to save")
    time.sleep(600)
"""


def python_on(hosts, path):
    """For --python. It runs each agent on the host of its number, and all else here."""
    script = f"""
        #!{sys.executable}
        import os, sys
        command = [sys.executable, *sys.argv[1:]]
        if "agent" in command:
            prefix = {[host.prefix for host in hosts]}[int(command[command.index("--node") + 1])]
            command = [*prefix, *command[: command.index("--leader")], "--leader={hosts[0].address}:2222"]
        os.execvp(command[0], command)
    """
    write(path, script).chmod(0o755)
    return str(path)


@pytest.mark.slow
def test_a_partition_names_the_node_and_is_retried_from_what_was_saved(project, tmp_path, monkeypatch):
    monkeypatch.setenv("DTRAIN_HEARTBEAT_LIMIT", "3")
    monkeypatch.setenv("DTRAIN_STOP_GRACE", "60")
    with Network() as network:
        hosts = [network.add_host(), network.add_host()]
        job = submit(CODE, nodes=2, framework="none", retries=1, python=python_on(hosts, tmp_path / "python"))
        until(lambda: job.logs().count("ready to save") == 2)
        hosts[1].shell("ip link set eth0 down")
        losses = until(lambda: len(found := events(job, "failure")) == 2 and found)
        hosts[1].shell("ip link set eth0 up")
        logs = job.wait().logs()

    assert {each["node"]: each["lost"] for each in losses} == {0: 1, 1: 0}
    assert "attempt 2 of 2: node 1 was lost: its agent was silent for 3 s" in logs
    assert logs.count("found in time") == 2
