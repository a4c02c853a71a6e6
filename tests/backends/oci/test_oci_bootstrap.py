"""Tests the script that an OCI node runs, when it can't start its agent."""

import json
import os
import subprocess
import sys

import pytest

from jupyter_dtrain.backends.batch.bootstrap import FAULT_FILE, fault_in
from jupyter_dtrain.backends.oci.client import OciClient


@pytest.mark.parametrize(
    ("rank", "more", "said"),
    [
        ("0", [], "OCI gave a node the rank 0, where 1 to 2 was expected\nIf the pools differ"),
        ("1", ["--python", "/no/python"], "a node could not run /no/python: No such file or directory\n"),
        ("", ["--python", sys.executable], "OCI gave a node the rank none"),
    ],
)
def test_it_leaves_the_reason_in_staging(tmp_path, rank, more, said):
    (tmp_path / "start.py").write_bytes(OciClient.bootstrap.as_script())
    (tmp_path / "launch.json").write_text(json.dumps({"nodes": [{}] * 3}))
    words = ["--job", tmp_path, "--every", "1", "--sync-every", "1", "--ranks", "1", "2", *more]
    done = subprocess.run(
        [sys.executable, "-I", tmp_path / "start.py", *words],
        env={**os.environ, "NODE_RANK": rank},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert fault_in([(tmp_path / FAULT_FILE).read_text()]).startswith(said)
    assert fault_in([done.stderr]).startswith(said)
