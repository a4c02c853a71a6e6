"""Translates the OCI-only part of a job file, `spec.infrastructure`, into flags."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .. import values
from .document import Section

_LOCATION_KEYS = {
    "project": "projectId",
    "compartment": "compartmentId",
    "subnet": "subnetId",
    "log-group": "logGroupId",
    "log": "logId",
}


def location(section: Section) -> dict[str, Any]:
    found = {flag: section.take(key) for flag, key in _LOCATION_KEYS.items()}
    return {**found, "tag": section.take("freeformTags", _tags), "mount": _mounts(section)}


def shape(section: Section, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the shape flags. A machine set by a flag gets the file's CPUs and memory only if it is flex."""
    details = section.section("shapeConfigDetails")
    found = {
        "machine": section.take("shapeName"),
        "cpus": details.take("ocpus", values.cores),
        "memory": details.take("memoryInGBs", _gigabytes),
    }
    if given.keys() & {"machine", "accelerator"}:
        flexible = given.get("machine", "").lower().endswith(".flex")
        found = {"cpus": found["cpus"], "memory": found["memory"]} if flexible else {}
    return {**found, "disk": section.take("blockStorageSize", _gigabytes)}


def syncing(env: Mapping[str, str], work_dir: str | None) -> dict[str, Any]:
    """Returns the flags for SYNC_ARTIFACTS. The target is the work folder, or the bucket WORKSPACE."""
    if not values.switch(env.get("SYNC_ARTIFACTS") or False):
        return {}
    target = work_dir
    if bucket := env.get("WORKSPACE"):
        namespace = re.match(r"oci://[^/@]+(@[^/]+)", work_dir or "")
        target = namespace and f"oci://{bucket}{namespace[1]}/{env.get('WORKSPACE_PREFIX', '').strip('/')}"
    return {"sync-to": target, "sync-every": env.get("SYNC_SLEEP") or None}


def _gigabytes(value: Any) -> str:
    if not re.fullmatch(r"\d+(\.\d*)?", number := values.text(value).strip(), re.ASCII) or not float(number):
        raise ValueError("expected a number of gigabytes, such as 50.")
    return f"{number}G"


def _tags(value: Any) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(each, str | None) for each in value.values()):
        raise ValueError("expected lines of `name: text`, indented below it.")
    return {str(name): text or "" for name, text in value.items()}


def _mounts(section: Section) -> dict[str, str] | None:
    pairs = [
        (each.require("dest"), each.require("src", _bucket)) for each in section.sections("storageMount")
    ]
    return {path if path[0] == "/" else f"/mnt/{path}": uri for path, uri in pairs if path and uri} or None


def _bucket(value: Any) -> str:
    if not (uri := values.text(value)).startswith("oci://"):
        raise ValueError("File Storage can't be mounted. Give oci://BUCKET@NAMESPACE/PREFIX.")
    return uri
