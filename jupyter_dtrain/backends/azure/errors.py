"""Explains Azure's errors. A message's first line says what happened, and the rest what to do."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..batch.bootstrap import fault_in
from ..batch.client import NEEDS_PYTHON, quote_log
from .options import Scope

SIGN_IN = (
    "Run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or renew --token-file."
)


def refusal(status: int, code: str, message: str, scope: Scope) -> str:
    said = f"Azure says: {_shortened(message)}"
    workspace = f"az ml workspace create --name {scope.workspace} {scope.group_flags}"
    if status == 401:
        return f"Azure did not accept the credentials. {said}\n{SIGN_IN}"
    if code in ("SubscriptionNotFound", "InvalidSubscriptionId"):
        return f"You have no subscription {scope.subscription}.\nSee those that you have: az account list"
    if code == "ResourceGroupNotFound":
        return (
            f"There is no resource group {scope.group}.\nCheck the name, or create it and a workspace:\n"
            f"az group create {scope.group_flags.replace('--resource-group', '--name')} --location REGION\n"
            f"{workspace}"
        )
    if status == 404 and re.search(rf"workspaces/{re.escape(scope.workspace)}(?![\w/-])", message):
        return (
            f"There is no workspace {scope.workspace} in {scope.group}.\n"
            f"Check the name, or create it:\n{workspace}"
        )
    if capacity := _about_capacity(f"{code} {message}", said, scope):
        return capacity
    if status == 403:
        return (
            f"{said}\nYou need the role AzureML Data Scientist, and for clusters AzureML Compute Operator: "
            f"az role assignment create --assignee YOU --role 'AzureML Data Scientist' --scope '{scope.path}'"
        )
    return f"{said}\n--dry-run prints the request."


def failure(message: str, log: Sequence[str], scope: Scope) -> str:
    """Explains a failed job. `log` holds the last lines that its nodes printed."""
    said = f"Azure says: {_shortened(message) or 'it failed, and no more'}"
    if found := fault_in(log) or _about_capacity(message, said, scope):
        return found
    end = quote_log(log)
    if re.search(r"(status )?code:? 12[67]\b|: (command )?not found", f"{message}\n{end}"):
        return f"the container could not start. {said}\n{NEEDS_PYTHON}\n{end}".rstrip()
    if re.search(r"ScriptExecution\.|data-capability|mount", message):
        advice = "Check that the container or share exists, and that the job's --identity may use it."
        return f"a store could not be mounted. {said}\n{advice}"
    if re.search(r"pull|image", message, re.IGNORECASE):
        return f"{said}\nCheck --image, and that the workspace may pull from its registry."
    return f"{said}\n{end}".rstrip()


def _about_capacity(text: str, said: str, scope: Scope) -> str | None:
    where = f"--workspace-name {scope.workspace} {scope.group_flags}"
    if re.search("quota", text, re.IGNORECASE):
        return (
            f"There is too little quota. {said}\nAsk for more in the studio, under Quota, or choose another "
            f"--machine, fewer --nodes or --spot. What you have: az ml compute list-usage {where}"
        )
    if re.search(r"vm ?size|virtual machine size|instance ?type", text, re.IGNORECASE):
        return (
            f"The workspace's region does not offer that VM size. {said}\nChoose another --machine: "
            f"az ml compute list-sizes {where}"
        )
    return None


def _shortened(message: str) -> str:
    return " ".join(message.split())[:500]
