"""Explains Vertex's errors. A message's first line says what happened, and the rest what to do."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..batch.bootstrap import fault_in
from ..batch.client import LOG_LINES, NEEDS_PYTHON, quote_log
from . import bucket

_EXIT = re.compile(r"replica (workerpool\d-\d+) exited with a non-zero status of (\d+)")
_QUOTA_METRIC = re.compile(r"aiplatform\.googleapis\.com/\w+")
_STOCKOUT = re.compile("Resources are insufficient|STOCKOUT")


def refusal(status: int | None, message: str, project: str, region: str) -> str | None:
    """Explains an error from the API. Returns None if trying again may help."""
    message = " ".join(message.split())
    metrics = [name for name in _QUOTA_METRIC.findall(message) if "requests" not in name]
    if status == 429 and metrics:
        return _quota(metrics, project, region)
    if status == 403 and re.search("SERVICE_DISABLED|has not been used|is disabled", message):
        enable = f"gcloud services enable aiplatform.googleapis.com --project {project}"
        return f"Vertex AI is not enabled in {project}.\n{enable}"
    if status == 403 and "billing" in message.lower():
        link = f"https://console.cloud.google.com/billing/linkedaccount?project={project}"
        return f"Vertex says: {message}\nGive the project a billing account: {link}"
    if status in (400, 403) and re.search(r"act ?as", message, re.IGNORECASE):
        return (
            f"Vertex says: {message}\nYou need roles/iam.serviceAccountUser on that account: "
            "gcloud iam service-accounts add-iam-policy-binding ACCOUNT --member user:YOU "
            "--role roles/iam.serviceAccountUser"
        )
    if status == 403:
        return (
            f"Vertex says: {message}\nCheck --project, and that you have the role: gcloud projects "
            f"add-iam-policy-binding {project} --member user:YOU --role roles/aiplatform.user"
        )
    if status == 400 and "same regional location" in message:
        return f"Vertex says: {message}\nThe bucket must be in {region}. {bucket.advice(project, region)}."
    if status in (400, 404):
        return f"Vertex says: {message}\nCheck --project and --region. --dry-run prints the request."
    return None


def failure(message: str, log: Sequence[tuple[str, str]], project: str, region: str) -> str:
    """Explains a failed job. `log` holds the last (task, text) pairs of Vertex's own log."""
    if metrics := _QUOTA_METRIC.findall(message):
        return _quota(metrics, project, region)
    if is_stockout(message):
        return (
            f"Vertex has no such machines free in {region}, or took spot machines back\n"
            "This is not your quota. Try again later, or with another --region or --accelerator, "
            "or queue for them with --flex-start."
        )
    if "ran out of memory" in message:
        return (
            f"a node ran out of memory. Vertex says: {_sentence(message)}\n"
            "Ask for more with --memory, or use a smaller batch or fewer --procs."
        )
    exited = _EXIT.search(message)
    lines = [text for task, text in log if task == (exited[1] if exited else task)]
    if fault := fault_in(lines):
        return fault
    said = quote_log(list(dict.fromkeys(lines[-LOG_LINES:])))
    if "StartError" in message or (exited and exited[2] in ("126", "127", "128")):
        cause = f"the container could not start. Vertex says: {_sentence(message)}"
        return f"{cause}\n{NEEDS_PYTHON}\n{said}".rstrip()
    if "can't open file" in said:
        advice = "Give the account that the job runs as roles/storage.objectAdmin on the --staging bucket."
        return f"a node could not read the job from staging\n{advice}\n{said}"
    return f"Vertex says: {_sentence(message) or 'the job failed, and no more'}\n{said}".rstrip()


def _quota(metrics: Sequence[str], project: str, region: str) -> str:
    return (
        f"The job needs more quota in {region}: {', '.join(dict.fromkeys(metrics))}\nAsk for it at "
        f"https://console.cloud.google.com/iam-admin/quotas?project={project}, or choose another --region, "
        "another --accelerator or fewer --nodes."
    )


def _sentence(message: str) -> str:
    return re.split(r"\n|\s*To find out more", message.strip())[0][:500]


def is_stockout(message: str) -> bool:
    """Tells whether a job failed for want of free machines, and not of quota."""
    return bool(_STOCKOUT.search(message) and not _QUOTA_METRIC.search(message))


def needs_log(message: str) -> bool:
    """Tells whether the message alone is too little to explain the failure."""
    return not re.search(
        r"aiplatform\.googleapis\.com/custom|Resources are insufficient|ran out of memory", message
    )
