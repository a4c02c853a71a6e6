"""Tests how `start.py` finds a node's index and its leader, with an agent that only prints its arguments."""

import json
import os
import subprocess

import pytest

from jupyter_dtrain.backends.batch.bootstrap import FAULT_FILE, Bootstrap, fault_in
from jupyter_dtrain.backends.batch.encryption import encrypt, new_key
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from tests.support.jobs import write
from tests.support.pythons import find_python


@pytest.fixture
def start(tmp_path):
    python = find_python("3.9") or pytest.skip("needs Python 3.9: pyenv install 3.9")
    job, key = tmp_path / "jobs/a", new_key()
    write(job / "launch.json", Launch("a", "none", (Node(), Node("worker"))).to_json())
    write(tmp_path / "uses/a", json.dumps({"blobs": {}, "data": {}}))
    write(tmp_path / "secrets/a", "").write_bytes(encrypt({}, key))
    write(tmp_path / "bundle/lib/__main__.py", "import sys; print(*sys.argv[1:])")
    (job / "start.py").write_bytes(Bootstrap(index="{TASK}", leader="{FIRST}:{port}").as_script())
    words = ["--job", job, "--every", "1", "--port", "29500", "--bundle", tmp_path / "bundle"]

    def run(**variables):
        # With -S no package can be imported, as on a node.
        command, env = [python, "-I", "-S", job / "start.py", *words], {**os.environ, **variables}
        return subprocess.run(command, env=env | {"DTRAIN_KEY": key}, capture_output=True, text=True)

    return run


def test_the_templates_are_filled_from_the_nodes_variables(start):
    assert "--node 1 --leader head:29500" in start(TASK="1", FIRST="head").stdout


def test_a_missing_variable_is_named_in_staging_and_the_secrets_go(start, tmp_path):
    assert start(TASK="1").returncode == 1
    assert fault_in([(tmp_path / "jobs/a" / FAULT_FILE).read_text()]).startswith(
        "the platform did not set FIRST"
    )
    assert not (tmp_path / "secrets/a").exists()
