"""The trial load, made here before a job is sent where a failure would cost minutes and money."""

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


def try_loading(
    paths: AttemptPaths, secrets: Mapping[str, str], tick: Callable[[], object]
) -> Failure | None:
    """`tick` is called now and then, and may raise in order to end the trial."""
    if not (paths.bundle / "values").exists():
        return None
    with (
        tempfile.TemporaryDirectory(prefix="dtrain-trial-") as scratch,
        open(Path(scratch, "log"), "w+b") as log,
    ):
        command = [sys.executable, str(paths.bundle / "lib"), "trial", str(paths.launch), scratch]
        # The kernel has the GPUs.
        env = {**os.environ, **secrets, "CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "agg"}
        with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as trial:
            try:
                while not _ends_soon(trial):
                    tick()
            finally:
                trial.kill()
        verdict = Path(scratch, "verdict.json")
        found = json.loads(verdict.read_bytes()) if verdict.exists() else None
    if found is None:
        found = {"summary": f": the process ended with status {trial.returncode}", "traceback": ""}
    if not found:
        return None
    cause = found["summary"].removeprefix("rank 0 failed")
    hint = "Nothing was launched. Create that value inside the cell, or try the job with --backend local."
    return Failure(f"the job's values could not be loaded{cause}", found["traceback"], hint)


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(timeout=0.25)
    except subprocess.TimeoutExpired:
        return False
    return True
