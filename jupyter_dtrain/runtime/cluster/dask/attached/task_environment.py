"""Gathers what an attached job's tasks need: its modules, its variables and its packages' versions."""

from __future__ import annotations

import hashlib
import io
import os
import sys
import sysconfig
import tarfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from ....frameworks.engines.engine_process import PRIVATE_VARIABLE
from ....protocol.launch import JOB_VARIABLE, Launch
from ....protocol.manifest import read_manifest
from ....protocol.output_paths import OUTPUT_VARIABLE
from .worker_plugin import version_of

_OWN_VARIABLES = (JOB_VARIABLE, "DTRAIN_FRAMEWORK", "SCHEDULER_IP", "SCHEDULER_PORT")


def task_environment(bundle: Path) -> dict[str, Any]:
    manifest = read_manifest(bundle)
    launch = Launch.read(bundle.with_name("launch.json"))
    private = PRIVATE_VARIABLE in os.environ
    outputs = {OUTPUT_VARIABLE: "", "OCI__SYNC_DIR": "", **launch.output_folders}
    variables = [
        *_OWN_VARIABLES,
        *manifest["env"],
        *launch.env,
        *launch.secret_names,
        *(outputs if private else ()),
    ]
    # With --pip the driver has an environment of its own, which holds only what was added.
    added = metadata.distributions(path=[sysconfig.get_path("purelib")] if launch.packages.asked else [])
    packages = [*launch.packages.pins, *(each.metadata["Name"] for each in added)]
    modules, archive = _pack(
        {"jupyter_dtrain": bundle / "lib" / "jupyter_dtrain", **_shipped(bundle, manifest)}
    )
    return {
        # The attempt's id, since an earlier attempt's plugin may still be there.
        "job_id": f"{launch.job_id}-{launch.attempt + 1}" if launch.attempt else launch.job_id,
        "modules": {**modules, "jupyter_dtrain": "2"},  # any job's copy of format 2 will do
        "archive": archive,
        "env": {name: os.environ[name] for name in variables if name in os.environ},
        "outputs": outputs,
        "versions": {name: found for name in packages if (found := version_of(name))},
        "private": private,
        "path": sys.path,
        "cwd": os.getcwd(),
    }


def _shipped(bundle: Path, manifest: dict[str, Any]) -> dict[str, Path]:
    """Returns the shipped top-level modules by name, except the main script, which is pickled by value."""
    program = manifest["program"]
    script = bundle / "files" / program["file"] if program["kind"] == "script" else None
    return {
        path.stem: path
        for entry in reversed(manifest["path"])
        for path in sorted(Path(os.path.normpath(bundle / "files" / entry)).glob("*"))
        if path.stem.isidentifier() and path != script and (path.suffix == ".py" or any(path.rglob("*.py")))
    }


def _pack(modules: dict[str, Path]) -> tuple[dict[str, str], bytes]:
    """Returns each module's digest, and one archive of them all."""
    digests, packed = {}, io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
        for name, top in modules.items():
            digest = hashlib.sha256()
            for file in _files_of(top):
                archive.add(file, str(file.relative_to(top.parent)))
                digest.update(os.fsencode(file.relative_to(top.parent)) + file.read_bytes())
            digests[name] = digest.hexdigest()
    return digests, packed.getvalue()


def _files_of(top: Path) -> Iterator[Path]:
    found = sorted(top.rglob("*")) if top.is_dir() else [top]
    return (path for path in found if path.is_file() and path.parent.name != "__pycache__")
