"""Which image a pool runs in, unless the user has named one."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...spec import JobSpec, Pool
from ..mounted import packaging
from . import tpus

# By framework and hardware: Google's newest prebuilt training images. All are past their published end.
_PREBUILT = {
    "torch": {"cpu": "pytorch-xla.2-4.py310", "gpu": "pytorch-gpu.2-4.py310", "tpu": "pytorch-tpu.2-2.cp310"},
    "tensorflow": {"cpu": "tf-cpu.2-17.py310", "gpu": "tf-gpu.2-17.py310", "tpu": "tf-tpu.2-15.cp310"},
    "other": {"cpu": "sklearn-cpu.1-6", "gpu": "sklearn-gpu.1-6", "tpu": "tf-tpu.2-15.cp310"},
}
SERVING = {"torch": "pytorch-cpu.2-4", "tensorflow": "tf2-cpu.2-15", "none": "sklearn-cpu.1-6"}


def registry(region: str) -> str:
    """Google keeps its images in three places, and not in every region."""
    continent = {"europe": "europe", "me": "europe", "africa": "europe", "asia": "asia", "australia": "asia"}
    return f"{continent.get(region.partition('-')[0], 'us')}-docker.pkg.dev"


def is_prebuilt(image: str) -> bool:
    return bool(
        re.match(r"((us|europe|asia)-docker\.pkg\.dev/vertex-ai|gcr\.io/cloud-aiplatform)/training/", image)
    )


def image_for(pool: Pool, pools: Sequence[Pool], spec: JobSpec, framework: str, region: str) -> str:
    if pool.image:
        return pool.image
    if pool.role == "reduction-server":
        return f"{registry(region)}/vertex-ai-restricted/training/reductionserver:latest"
    hardware = "tpu" if tpus.is_tpu(pool) else "gpu" if pool.accelerator else "cpu"
    reduces = any(each.role == "reduction-server" for each in pools)  # which takes a plug-in that they have
    if spec.package == "sdist" or (framework in _PREBUILT and (reduces or hardware == "tpu")):
        name = _PREBUILT.get(framework, _PREBUILT["other"])[hardware]
        return f"{registry(region)}/vertex-ai/training/{name}:latest"
    return packaging.PYTHON_IMAGE


def python_of(image: str) -> tuple[int, int] | None:
    if not is_prebuilt(image):
        return packaging.python_of(image)
    if re.search(r"/sklearn-\w+\.1-6", image):
        return 3, 10
    return (3, int(found[1])) if (found := re.match(r".*\.(?:py|cp)3(\d+)", image)) else None
