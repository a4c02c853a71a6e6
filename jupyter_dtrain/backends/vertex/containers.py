"""Chooses the image of each pool, and recognises Google's prebuilt images."""

from __future__ import annotations

import re
import sys

from ...spec import Pool
from ..batch import images
from . import tpus

_PREBUILT = re.compile(r"((us|europe|asia)-docker\.pkg\.dev/vertex-ai|gcr\.io/cloud-aiplatform)/training/")
# The last release of each family of prebuilt training images. All are past their end of availability.
_WITHDRAWN = {"tf": (2, 17), "pytorch": (2, 4), "sklearn": (1, 6), "scikit-learn": (1, 6), "xgboost": (2, 1)}
_NEWEST_PYTHON_ON_TPUS = {"torch": (3, 13), "tensorflow": (3, 10)}  # limited by TPU builds


def registry(region: str) -> str:
    """Returns the registry nearest to the region. Google keeps its images in only three."""
    continent = {"europe": "europe", "me": "europe", "africa": "europe", "asia": "asia", "australia": "asia"}
    return f"{continent.get(region.partition('-')[0], 'us')}-docker.pkg.dev"


def is_prebuilt(image: str) -> bool:
    return bool(_PREBUILT.match(image))


def is_withdrawn(image: str) -> bool:
    found = is_prebuilt(image) and re.search(r"/training/([a-z-]+)-(?:[cgt]pu|xla)\.(\d+)-(\d+)", image)
    return bool(found and (int(found[2]), int(found[3])) <= _WITHDRAWN.get(found[1], (0, 0)))


def image_for(pool: Pool, framework: str, region: str) -> str:
    if pool.image:
        return pool.image
    if pool.role == "reduction-server":
        return f"{registry(region)}/vertex-ai-restricted/training/reductionserver:latest"
    if not tpus.is_tpu(pool):
        return images.PYTHON_IMAGE
    python = max(sys.version_info[:2], tpus.oldest_python(pool))
    return "python:{}.{}".format(*min(python, _NEWEST_PYTHON_ON_TPUS.get(framework, python)))


def python_of(image: str) -> tuple[int, int] | None:
    if not is_prebuilt(image):
        return images.python_of(image)
    if re.search(r"/sklearn-\w+\.1-6", image):
        return 3, 10
    return (3, int(found[1])) if (found := re.match(r".*\.(?:py|cp)3(\d+)", image)) else None
