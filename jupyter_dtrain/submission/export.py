"""Exports a job to a folder. An earlier export there is replaced, and the user's other files are kept."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import images
from ..backends import Backend, NodePython, PlanInput
from ..backends.base import AttemptPaths, Request
from ..backends.local import LocalBackend, LocalOptions
from ..bundle import archives, formats
from ..bundle.writer import Progress
from ..capture.files.requirements import add_installed
from ..errors import Refused
from ..runtime.protocol.launch import Launch
from ..runtime.system.files import files_under
from ..spec import JobSpec, Pool
from . import data
from .config import JobConfig
from .packages import is_locked
from .plan import Plan

_CONTENTS = ".dtrain-export.json"  # lists our files' hashes, so that the user's edits are noticed


class _ExportBackend(LocalBackend):
    """Plans like `local`, but ignores this machine's cores and GPUs, since an export runs elsewhere."""

    layout = Backend.layout

    def python(self, spec: JobSpec, pools: Sequence[Pool], framework: str) -> NodePython:
        return NodePython(interpreter=super().python(spec, pools, framework).interpreter)

    def plan(self, paths: AttemptPaths, plan_input: PlanInput) -> Request:
        return {}


def for_anywhere(config: JobConfig) -> JobConfig:
    """Returns the config of a job that is tied neither to a backend nor to this machine."""
    backend = _ExportBackend(LocalOptions(config.options.get("python")))
    problems: list[str] = []
    notes = list(config.notes)
    sources = data.gather(config.spec, backend, problems, notes)
    Refused.raise_for(problems)
    return dataclasses.replace(config, backend=backend, data=sources, notes=tuple(dict.fromkeys(notes)))


def write_runnable(plan: Plan, bundle: Path, blobs: Path, progress: Progress | None) -> tuple[Launch, str]:
    """Writes a bundle that `python` can run, and returns its launch and its digest."""
    plan = _with_cryptography(plan)
    launch = dataclasses.replace(plan.launch, job_id="export")
    digest = plan.write_bundle(bundle, blobs, progress, portable=True)
    receipt = "\n".join(plan.receipt())
    formats.make_runnable(
        bundle, launch, plan.requirements.listed(), name=plan.name, shape=plan.shape, receipt=receipt
    )
    return launch, digest


def _with_cryptography(plan: Plan) -> Plan:
    """Adds the package that makes a Dask cluster's TLS key on the nodes, since an export holds no secret."""
    if plan.launch.framework != "dask" or is_locked(plan.requirements):
        return plan
    requirements = plan.requirements.copy()
    add_installed(requirements, {"cryptography"}, pins_only=True)
    packages = dataclasses.replace(plan.launch.packages, pins=requirements.pins)
    launch = dataclasses.replace(plan.launch, packages=packages)
    return dataclasses.replace(plan, requirements=requirements, launch=launch)


def base_image(config: JobConfig) -> str:
    base = config.pools[0].image or images.DEFAULT_BASE
    if problem := images.problem_with(base):
        raise Refused(f"--image {base}: {problem}")
    if any(pool.image != config.pools[0].image for pool in config.pools):
        raise Refused("One image runs all the nodes, so the pools can't each have their own. Give --image.")
    return base


def export(plan: Plan, folder: Path, form: str, progress: Progress | None = None) -> str:
    """Writes the export, and returns the command that runs it, with `{}` in place of the folder."""
    try:
        earlier = _earlier_export(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".dtrain-", dir=folder) as scratch:
            draft, command = _write(plan, Path(scratch), form, progress)
            _replace(folder, earlier, draft)
    except OSError as error:
        raise Refused(f"The export can't be written to {folder}: {error}. Choose another folder.") from None
    return command


def _write(plan: Plan, scratch: Path, form: str, progress: Progress | None) -> tuple[Path, str]:
    bundle, wrapped = scratch / "bundle", scratch / "wrapped"
    wrapped.mkdir()
    launch, digest = write_runnable(plan, bundle, scratch / "blobs", progress)
    name = formats.module_name(plan.name)
    if form == "sdist":
        digest = hashlib.sha256((digest + launch.to_json()).encode()).hexdigest()
        sdist = formats.write_sdist(archives.members(bundle), name, digest, wrapped)
        return wrapped, f"pip install {{}}/{sdist.name} && python -m {name}"
    if form == "docker":
        formats.write_docker_context(bundle, launch, base_image(plan.config), wrapped)
        return wrapped, f"docker build --tag {name} {{}} && docker run {name}"
    return bundle, "python {}"


def _earlier_export(folder: Path) -> list[str]:
    """Returns the files of an earlier export in the folder. Raises `Refused` if one has been edited."""
    try:
        hashes: dict[str, Any] = dict(json.loads((folder / _CONTENTS).read_bytes())["files"])
    except (OSError, ValueError, TypeError, KeyError):
        return []
    present = {str(path.relative_to(folder)) for path in files_under(folder)} & hashes.keys()
    Refused.raise_for(
        f"{folder / name} has been edited since the last export. Move it away, or export to another folder."
        for name in sorted(present)
        if _hash(folder / name) != hashes[name]
    )
    return [*present, _CONTENTS]


def _replace(folder: Path, earlier: list[str], draft: Path) -> None:
    hashes = {str(path.relative_to(draft)): _hash(path) for path in sorted(files_under(draft))}
    (draft / _CONTENTS).write_text(json.dumps({"format": 1, "files": hashes}, indent=1) + "\n")
    tops = {Path(name).parts[0] for name in earlier}
    taken = [name for name in os.listdir(draft) if name not in tops and os.path.lexists(folder / name)]
    taken += [name for name in hashes.keys() - earlier if os.path.lexists(folder / name)]
    if taken:
        raise Refused(f"{folder / min(taken)} is in the way. Export to a new folder, or move it.")
    for name in earlier:
        (folder / name).unlink()
    for parent in (parent for top in tops for parent, _, _ in os.walk(folder / top, topdown=False)):
        with contextlib.suppress(OSError):
            os.rmdir(parent)
    for path in sorted(draft.rglob("*")):
        if path.is_dir():
            (folder / path.relative_to(draft)).mkdir(exist_ok=True)
        else:
            path.chmod(path.stat().st_mode | 0o644)  # large values are read-only in the store
            path.rename(folder / path.relative_to(draft))


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
