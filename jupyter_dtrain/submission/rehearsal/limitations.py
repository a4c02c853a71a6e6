"""Lists what the real nodes have and a rehearsal lacks, and recognizes the errors that each lack causes."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

from ...runtime.protocol.launch import ENGINES
from ..plan import Plan
from .scale_down import ScaledJob, gets_gpus

_MOST_LISTED = 5


@dataclass(frozen=True)
class Limitation:
    """Describes one thing that a rehearsal can't check."""

    what: str  # the text that follows "Unchecked by the rehearsal:"
    patterns: tuple[str, ...]  # match the lines of the errors that this limitation causes
    certain: bool = True  # if False, the limitation is reported only when it explains a failure

    def explains(self, evidence: str) -> bool:
        return any(re.search(pattern, evidence, re.IGNORECASE | re.MULTILINE) for pattern in self.patterns)


def _mention(pattern: str) -> str:
    """Wraps `pattern` so that it skips errors that quote a misspelt name, as `torch.cuda.is_availble`."""
    return rf"^(?!(Attribute|Key|Type)Error).*({pattern})"


_NO_GPU = (
    _mention(r"(?<![a-z])(cuda|cudnn|cublas|nccl|nvidia|nvml|gpus?|tpus?|xla|rocm|triton)(?![a-z])"),
    _mention(r"libcu|libtpu|device ordinal|not implemented for '(Half|BFloat16)'|\b(bf|fp)16\b|flash.?att"),
    r"'torch\._C' has no attribute",
)
_NO_MODULE = (r"ModuleNotFoundError|ImportError|PackageNotFoundError|No module named|pip.*install",)
_OTHER_VERSION = (r"module '.*' has no attribute|unexpected keyword argument", _mention(r"\bversion\b"))
_NO_FILE = (r"FileNotFoundError|No such file|not found|does not exist|exit (status|code) 127",)
_NO_VARIABLE = (r"^KeyError: '(?-i:[A-Z][A-Z0-9_]+)'",)
_NOTHING_READ = (
    r"num_samples=0|No objects to concatenate|need at least one array|StopIteration|list index out of range",
    _mention(r"\bempty\b|\bno (\w+ )?(files|data|samples|images)\b"),
)
_NO_LOGIN = (
    _mention(r"credential|unauthori[sz]ed|unauthenticated|authenticat|forbidden|access.?denied|api.?key"),
    _mention(r"\b40[13] (client|error)|(error|status|code):? 40[13]\b|gated repo|ConfigFileNotFound"),
)
_OTHER_SIZE = (
    _mention(r"world.?size|mesh|divisible|num_(nodes|processes|replicas)|device_count"),
    _mention(r"(invalid|global|group|dst|src|peer|root) rank|rank.* (out of|less than|not part of)"),
    _mention(r"(\d|number of|enough) (ranks|processes|workers|nodes|devices|replicas|cpus|resources)"),
)
_NO_MEMORY = (
    r"MemoryError|OutOfMemory|ResourceExhausted|SIGKILL|SIGBUS|No space left on device",
    _mention(r"out of (shared )?memory|(can't|cannot|unable to|failed to) allocate|bad_alloc"),
)
_NO_NETWORK = (
    r"gaierror|name resolution|Name or service not known|Network is unreachable|Max retries exceeded",
    r"URLError|ConnectTimeout|ConnectError|couldn't connect to|offline mode",
    _mention(r"\b(gs|s3|oci|az|abfss?|azureml|hdfs)://|gcsfs|s3fs|ocifs|adlfs"),
)
_PLATFORMS_VARIABLE = r"^KeyError: '(AIP_|CLOUD_ML_|CLUSTER_SPEC|OCI_|JOB_RUN_|AZUREML_|MLFLOW_|KUBERNETES_)"


def limitations_of(plan: Plan, scaled: ScaledJob) -> list[Limitation]:
    return [
        *_for_accelerators(plan, scaled),
        *_for_data(scaled),
        *_for_packages(plan, scaled),
        *_for_software(plan),
        *_for_secrets(plan),
        *_for_this_machine(plan, scaled),
    ]


def _for_accelerators(plan: Plan, scaled: ScaledJob) -> Iterator[Limitation]:
    config = plan.config
    asks = gets_gpus(plan) or any(pool.accelerator and pool.accelerator.count for pool in config.pools)
    if scaled.has_gpus:
        yield Limitation("the job's own GPUs, which differ from those here", _NO_GPU, certain=False)
    elif asks:
        yield Limitation("all that needs a GPU or TPU, since this machine has none for each rank", _NO_GPU)
    elif plan.launch.attached or config.options.get("cluster"):
        yield Limitation("any GPUs that the cluster has", _NO_GPU, certain=False)


def _for_data(scaled: ScaledJob) -> Iterator[Limitation]:
    for path, why in scaled.absent_data.items():
        named = _mention(rf"(?<![\w.-]){re.escape(os.path.normpath(path))}(?![\w-]|\.\w)")
        yield Limitation(f"the data at {path}, which {why}", (named, *_NOTHING_READ))


def _for_packages(plan: Plan, scaled: ScaledJob) -> Iterator[Limitation]:
    asked = [line for line in plan.config.requirements.lines if not line.startswith("-")]
    satisfied = {line: _is_satisfied(line) if scaled.python == sys.executable else None for line in asked}
    if absent := [line for line in asked if satisfied[line] is None]:
        yield Limitation(f"packages that only the nodes get ({_listed(absent)})", _NO_MODULE)
    if mismatched := [line for line in asked if satisfied[line] is False]:
        yield Limitation(
            f"versions that only the nodes get ({_listed(mismatched)})", (*_NO_MODULE, *_OTHER_VERSION)
        )
    if any(re.search(r"\bpip3?\W+install\b", text) for text in plan.captured.cells.values()):
        yield Limitation("what the code installs with pip, which installs nothing here", _NO_MODULE)


def _is_satisfied(line: str) -> bool | None:
    """Returns whether this Python has the required version, or None if it has none or can't tell."""
    try:
        wanted = Requirement(line.partition(" --")[0])
        version = metadata.version(wanted.name)
    except (InvalidRequirement, metadata.PackageNotFoundError):
        return None
    if wanted.url or not wanted.specifier.contains(version, prereleases=True):
        return False
    return None if wanted.extras else True


def _listed(lines: list[str]) -> str:
    names = [line.partition(" --")[0] for line in lines[:_MOST_LISTED]]  # without their hashes
    return ", ".join(names) + ", …" * (len(lines) > _MOST_LISTED)


def _for_software(plan: Plan) -> Iterator[Limitation]:
    config = plan.config
    if config.spec.setup:
        yield Limitation("--setup, which runs only on the nodes", (*_NO_MODULE, *_NO_FILE, *_NOTHING_READ))
    python = config.backend.python(config.spec, config.pools, plan.launch.framework)
    patterns = (*_NO_MODULE, *_OTHER_VERSION, *_NO_FILE, *_NO_VARIABLE)
    if config.spec.dockerfile or any(pool.image for pool in config.spec.resolved_pools()):
        yield Limitation("the job's image, since it ran in this machine's Python", patterns)
    elif python.is_users and not python.interpreter:
        yield Limitation("the nodes' own Python, since it ran in this machine's", patterns)


def _for_secrets(plan: Plan) -> Iterator[Limitation]:
    for name in plan.config.variables.references:
        patterns = (rf"\b(?-i:{re.escape(name)})\b", "NoneType", *_NO_LOGIN)
        yield Limitation(f"the secret {name}, which only the nodes can read", patterns)


def _for_this_machine(plan: Plan, scaled: ScaledJob) -> Iterator[Limitation]:
    real, here = plan.launch, re.escape(str(scaled.folder))
    if real.framework in ENGINES:
        yield Limitation("the real cluster's size", _OTHER_SIZE, certain=False)
    elif real.spawns_ranks or real.world_size > scaled.launch.world_size:
        yield Limitation("the job's real number of ranks", _OTHER_SIZE, certain=False)
    yield Limitation("the memory and disk that the nodes have", _NO_MEMORY, certain=False)
    yield Limitation("the logins that the nodes have", _NO_LOGIN, certain=False)
    yield Limitation("what the nodes can reach over the network", _NO_NETWORK, certain=False)
    if plan.config.backend.remote:
        outside = rf"(No such file or directory|Permission denied): '(?!{here})/"
        yield Limitation("the nodes' own folders", (outside,), certain=False)
        yield Limitation("the variables that the platform sets", (_PLATFORMS_VARIABLE,), certain=False)
    else:
        yield Limitation("the files in your home folder", (f"{here}/home/",), certain=False)
