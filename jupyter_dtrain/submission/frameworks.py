"""Infers from the captured code which framework a job needs, and whether it starts its own ranks."""

from __future__ import annotations

import os
from collections.abc import Set

# In order of preference: code in JAX often borrows torch's or TensorFlow's data loading, and torch code
# TensorFlow's summaries, but not the other way round.
_PACKAGES = {
    "jax": {"jax", "flax", "optax", "equinox", "haiku"},
    "torch": {
        "torch",
        "torch_xla",
        "torchvision",
        "torchaudio",
        "lightning",
        "pytorch_lightning",
        "accelerate",
    },
    "tensorflow": {"tensorflow", "tf_keras"},
}
_COLLECTIVES = {
    "jax": ("jax.distributed", "jax.experimental.multihost_utils"),
    "torch": ("torch.distributed", "torch.nn.parallel"),
    "tensorflow": ("tensorflow.distribute",),
}
_ON_MPI = {"mpi4py", "horovod"}
_USUALLY_ON_TORCH = {"transformers", "diffusers", "peft", "trl", "timm", "deepspeed", "sentence_transformers"}
_CREATE_GROUP = {"init_process_group", "init_device_mesh", "MultiWorkerMirroredStrategy"}
_LAUNCHERS = {"spawn", "start_processes", "notebook_launcher", "elastic_launch", "launch_agent"}


def framework_of(packages: Set[str], references: Set[str]) -> str:
    if "ray" in packages:
        return "ray"
    if _computes_with_dask(packages, references):
        return "dask"
    if packages & _ON_MPI:
        return "mpi"
    for framework, prefixes in _COLLECTIVES.items():
        if any(reference.startswith(prefixes) for reference in references):
            return framework
    for framework, its_packages in _PACKAGES.items():
        if packages & its_packages:
            return framework
    if "keras" in packages:
        backend = os.environ.get("KERAS_BACKEND", "")
        return backend if backend in _PACKAGES else "tensorflow"
    return "torch" if packages & _USUALLY_ON_TORCH else "none"


def _computes_with_dask(packages: Set[str], references: Set[str]) -> bool:
    """Returns whether Dask runs the job, and does not just load data for ranks that form their own group."""
    if packages & {"distributed", "dask_ml"} or "dask.distributed" in references:
        return True
    forms_group = packages & _ON_MPI or _CREATE_GROUP & {name.rpartition(".")[2] for name in references}
    return "dask" in packages and not forms_group


def main_framework(framework: str, packages: Set[str]) -> str:
    """Returns which of torch, JAX and TensorFlow computes on the job's accelerators, or ""."""
    if "keras" in packages and (backend := os.environ.get("KERAS_BACKEND")) in ("torch", "jax"):
        return backend  # TensorFlow may be imported just to load data
    if packages & _PACKAGES.get(framework, set()):
        return framework
    underlying = framework_of(packages - {"ray", "dask", "distributed", "dask_ml", *_ON_MPI}, set())
    return underlying if underlying in _PACKAGES else ""


def uses_torch(packages: Set[str]) -> bool:
    return bool(packages & (_PACKAGES["torch"] | _USUALLY_ON_TORCH))


def keras_is_on_torch(packages: Set[str]) -> bool:
    return "keras" in packages and os.environ.get("KERAS_BACKEND") == "torch"


def may_fork_ranks(references: Set[str]) -> bool:
    """Returns whether code that starts its own ranks may do so other than by torch's `spawn`."""
    names = {reference.rpartition(".")[2] for reference in references}
    return "spawn" not in names or bool(names & _LAUNCHERS - {"spawn"})


def spawns_ranks(references: Set[str]) -> bool:
    used = {(reference.partition(".")[0], reference.rpartition(".")[2]) for reference in references}
    if any(package in ("torch", "accelerate") and name in _LAUNCHERS for package, name in used):
        return True
    if used & {("torch_xla", "launch"), ("torch_xla", "spawn")}:  # these start a process for each chip
        return True
    starts_processes = {("torch", "Process"), ("multiprocessing", "Process")} & used
    return bool(starts_processes) and ("torch", "init_process_group") in used
