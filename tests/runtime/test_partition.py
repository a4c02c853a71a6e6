"""Two agents, each in a network namespace, and a cable that is pulled."""

import dataclasses
import os
import subprocess
import sys

import pytest

from jupyter_dtrain.jobs.store import Store
from jupyter_dtrain.runtime import checkpoints
from jupyter_dtrain.runtime.events import EventReader, first_cause
from tests.support.hosts import Network
from tests.support.jobs import PATIENCE, submit, until

CODE = """
import signal
def save(*_):
    if dtrain.is_primary():
        (dtrain.checkpoint_dir() / "last").write_text("in time")
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("up")
time.sleep(float(os.environ.get("NAP", 0)))
"""


@pytest.mark.slow
def test_each_side_of_a_partition_gives_up_and_node_0_is_believed(project, tmp_path):
    folder = Store().folder(submit(CODE, nodes=2, framework="none").wait().id)  # for its bundle
    limits = dataclasses.replace(folder.launch.limits, heartbeat=3, stop_grace=60)
    launch, out = tmp_path / "launch.json", tmp_path / "out"
    launch.write_text(dataclasses.replace(folder.launch, limits=limits).to_json())

    def events(kind):
        return [each for each in EventReader(out).read() if each["kind"] == kind]

    with Network() as network:
        hosts, agents = [network.add_host(), network.add_host()], []
        for node, host in enumerate(hosts):
            places = [f"--launch={launch}", f"--out={out}", f"--folder={tmp_path}/{node}"]
            peers = [f"--node={node}", f"--leader={hosts[0].address}:2222"]
            command = [*host.prefix, sys.executable, folder.site.bundle / "lib", "agent", *places, *peers]
            agents.append(subprocess.Popen(command, env={**os.environ, "DTRAIN_TOKEN": "t", "NAP": "600"}))
        until(lambda: "".join(each["text"] for each in events("log")).count("up") == 2)
        hosts[1].shell("ip link set eth0 down")
        assert [agent.wait(PATIENCE) for agent in agents] == [1, 1]

    assert {each["node"]: each["lost"] for each in events("failure")} == {0: 1, 1: 0}
    assert first_cause(events("failure"))["summary"] == "node 1 was lost: its agent was silent for 3 s"
    assert checkpoints.restore(out, tmp_path / "packed").size == len("in time")
