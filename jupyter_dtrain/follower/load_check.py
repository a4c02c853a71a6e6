"""Loads a remote job's bundle here before it is launched, where a failure costs neither minutes nor money."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ..backends import AttemptPaths
from ..snapshot import Failure


def check_loading(
    paths: AttemptPaths, secrets: Mapping[str, str], tick: Callable[[], object]
) -> Failure | None:
    """Returns the failure, if the values don't load. `tick` is called regularly, and may raise to abort."""
    if not (paths.bundle / "values").exists():
        return None
    with tempfile.TemporaryDirectory(prefix="dtrain-load-check-") as scratch:
        command = [sys.executable, str(paths.bundle / "lib"), "trial", str(paths.launch), scratch]
        null = subprocess.DEVNULL
        # Hide the GPUs, so that the check takes none of their memory from the kernel.
        env = {**os.environ, **secrets, "CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "agg"}
        with subprocess.Popen(command, env=env, stdin=null, stdout=null, stderr=null) as process:
            try:
                while process.returncode is None:
                    try:
                        process.wait(timeout=0.25)
                    except subprocess.TimeoutExpired:
                        tick()
            finally:
                process.kill()
        report = Path(scratch, "verdict.json")
        found = json.loads(report.read_bytes()) if report.exists() else None
    if found is None:
        found = {"summary": f": the process ended with status {process.returncode}", "traceback": ""}
    if not found:
        return None
    cause = found["summary"].removeprefix("rank 0 failed")
    hint = "Nothing was launched. Create that value inside the cell, or try the job with --backend local."
    return Failure(f"the job's values could not be loaded{cause}", found["traceback"], hint)
