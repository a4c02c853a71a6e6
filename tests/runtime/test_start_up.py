"""Tests that an agent and a rank import only what every job needs, since each job waits for both."""

import subprocess
import sys
from pathlib import Path

import pytest

import jupyter_dtrain


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("agent.main", ["rank", "cluster", "frameworks.engines", "frameworks.mpi", "output.uploader"]),
        ("rank.main", ["agent", "cluster", "setup", "diagnostics", "checkpoints", "graph.reducers"]),
    ],
)
def test_what_only_some_jobs_need_is_imported_late(module, unwanted):
    code = f"import sys, jupyter_dtrain.runtime.{module}; print(*sys.modules)"
    root = Path(jupyter_dtrain.__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-ES", "-c", code], cwd=root, text=True).split()
    assert not {f"jupyter_dtrain.runtime.{name}" for name in unwanted} & set(loaded)
    assert not {"hashlib", "asyncio", "ssl", "jupyter_dtrain.storage"} & set(loaded)
