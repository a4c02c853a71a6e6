"""Captures what MLflow and Weights & Biases keep outside the notebook's variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ..collector import Collector
from ..kernel.settings import Setting

_SQLITE = "sqlite:///"
_NEEDS_A_RUN = ("log", "config", "summary", "watch", "log_artifact", "use_artifact", "define_metric", "save")


def mlflow_store(collector: Collector) -> dict[str, str]:
    """Ships MLflow's local store, and returns the environment variables that point the job to the copy."""
    mlflow: Any = sys.modules.get("mlflow")
    if mlflow is None:
        return {}
    uri = str(mlflow.get_tracking_uri())
    scheme = _SQLITE if uri.startswith(_SQLITE) else ""
    if not scheme and (urlsplit(uri).scheme not in ("", "file") or uri.startswith("databricks")):
        return {}
    store = Path(os.path.abspath(unquote(uri.removeprefix(scheme) if scheme else urlsplit(uri).path)))
    if not store.is_relative_to(collector.files.cwd):
        collector.findings.warnings.append(
            f"MLflow's store, {store}, is outside the notebook's folder, so the nodes must have it. "
            "Otherwise move it here, or use a tracking server."
        )
        return {}
    relative = collector.files.shown(store)
    collector.files.mention(relative, "MLflow's store")
    variables = {"MLFLOW_TRACKING_URI": scheme + relative} if mlflow.is_tracking_uri_set() else {}
    if experiment := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        variables["MLFLOW_EXPERIMENT_ID"] = experiment
    return variables


def open_runs(collector: Collector) -> Iterator[Setting]:
    """Yields the call that resumes the kernel's MLflow run in the job. Refuses use of an open W&B run."""
    references = collector.references
    mlflow: Any = sys.modules.get("mlflow")
    if mlflow and "mlflow" in collector.modules.packages and (run := mlflow.active_run()):
        yield "mlflow", "call", ("start_run", (run.info.run_id,), {})
    logs = any(name.startswith(f"wandb.{each}") for name in references for each in _NEEDS_A_RUN)
    if getattr(sys.modules.get("wandb"), "run", None) and logs and "wandb.init" not in references:
        collector.findings.problems.append(
            "The code logs to the W&B run that an earlier cell started, and that run ends with the kernel. "
            "Move wandb.init() into this cell."
        )
