"""Tests how agents reach node 0 when it opens its own port, as it does on a cloud or for an export."""

import os
import socket
import subprocess
import sys

import pytest

from jupyter_dtrain.runtime.protocol.agent_args import agent_command
from jupyter_dtrain.runtime.protocol.events import EventReader
from jupyter_dtrain.runtime.system.network import ReservedPort, host_and_port
from tests.support.jobs import submit

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_node_0_is_reached_by_either_family_and_known_by_that_address(store, tmp_path, monkeypatch, address):
    if ":" in address and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    monkeypatch.setenv("DTRAIN_ROLL_CALL_LIMIT", "30s")
    job = submit("print(os.environ['MASTER_ADDR'])", nodes=2, framework="torch").wait()
    paths, out, port = store.folder(job.id).paths, tmp_path / "out", ReservedPort()
    leader = ("--leader", host_and_port(address, port.number))
    commands = [
        agent_command(sys.executable, paths.bundle, paths.launch, out, tmp_path / str(node), node, *leader)
        for node in range(2)
    ]
    agents = [subprocess.Popen(each, env={**os.environ, "DTRAIN_TOKEN": "secret"}) for each in commands]
    assert [agent.wait() for agent in agents] == [0, 0]
    port.release()
    assert [each["text"] for each in EventReader(out).read() if each["kind"] == "log"] == [f"{address}\n"] * 2
