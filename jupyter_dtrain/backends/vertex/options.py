"""Declares Vertex's flags, and finds the defaults of Google's own tools. Nothing here needs the network."""

from __future__ import annotations

import configparser
import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...spec import values
from ...spec.flags import flag
from ..base import Sdk
from ..batch.options import ID_TAG, api_address, poll_flag

SDK = Sdk(
    "Google's SDK",
    "google-cloud-aiplatform",
    ("google.cloud.aiplatform_v1", "google.cloud.logging_v2", "gcsfs"),
    'pip install "jupyter-dtrain[vertex]"',
)
CREDENTIALS_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_USUAL_REGION = "us-central1"


_project = values.matching(
    r"([a-z0-9.-]+:)?[a-z0-9][a-z0-9-]{0,29}", "a project's id or number, such as my-project"
)
_region = values.matching(r"[a-z]+-[a-z]+\d+", "a region, and not a zone, such as europe-west4")


def _label(item: Any) -> tuple[str, str]:
    key, _, value = values.partition(item)
    key, value = str(key), str(value).lower() if isinstance(value, bool) else str(value)
    is_valid = re.fullmatch(r"[^\W\d_][\w-]{0,62}", key) and re.fullmatch(r"[\w-]{0,63}", value)
    if not is_valid or (key + value).lower() != key + value:
        raise ValueError(
            "expected KEY=VALUE, each up to 63 lowercase letters, digits, _ and -, with a letter first."
        )
    if key == ID_TAG:
        raise ValueError(f"{ID_TAG} is how the job is found again. Choose another key.")
    return key, value


@dataclass(frozen=True)
class VertexOptions:
    project: str | None = flag("ID", "The Google Cloud project. Default: as gcloud's.", parse=_project)
    region: str | None = flag("REGION", "Default: as gcloud's, else us-central1.", parse=_region)
    credentials: str | None = flag("FILE", "A key file. Default: application default credentials.", path=True)
    service_account: str | None = flag(
        "EMAIL",
        "The account that the job runs as. It must be able to read and write the bucket.",
        parse=values.matching(r"[^@\s]+@[^@\s]+", "its e-mail address"),
    )
    network: str | None = flag(
        "NAME",
        "A VPC network to peer with, as projects/NUMBER/global/networks/NAME.",
        parse=values.matching(r"projects/\d+/global/networks/[\w-]+", "projects/NUMBER/global/networks/NAME"),
    )
    label: Mapping[str, str] = flag("K=V", "Label the job.", parse=_label, kind="mapping")
    encryption_key: str | None = flag(
        "KEY",
        "A Cloud KMS key in the job's region, for its disks and its model.",
        parse=values.matching(
            r"projects/[^/]+/locations/[^/]+/keyRings/[^/]+/cryptoKeys/[^/]+",
            "projects/P/locations/REGION/keyRings/RING/cryptoKeys/KEY",
        ),
    )
    tensorboard: str | None = flag(
        "ID",
        "A Vertex AI TensorBoard, which shows what is written to AIP_TENSORBOARD_LOG_DIR. "
        "Needs --service-account.",
        parse=values.matching(
            r"(projects/[^/]+/locations/[^/]+/tensorboards/)?\d+", "its number, or its full name"
        ),
    )
    flex_start: bool = flag("", "Queue until all the GPUs can be had at once.", False)
    max_wait: float | None = flag(
        "DURATION", "With --flex-start: how long to queue. Default: 24h.", parse=values.positive_duration
    )
    python: str | None = flag("PATH", "The ranks' interpreter. Default: the kernel's; in an image, python3.")
    endpoint: str | None = flag(
        "URL", "Another address for the API, such as a private one.", parse=api_address
    )
    poll: float = poll_flag()

    def known_project(self) -> str | None:
        """Returns the configured project. None leaves it to the credentials, which may need the network."""
        variables = _variables("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
        from_file = _read_key_file(self.key_file()).get("project_id")
        return _first_valid(_project, [self.project, *variables, from_file, _gcloud("core", "project")])

    def known_region(self) -> str:
        variables = _variables(
            "GOOGLE_CLOUD_REGION", "CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION", "CLOUDSDK_AI_REGION"
        )
        return _first_valid(_region, [self.region, *variables, _gcloud("ai", "region")]) or _USUAL_REGION

    def key_file(self) -> str | None:
        path = self.credentials or os.environ.get(CREDENTIALS_VARIABLE)
        return os.path.abspath(path) if path else None


def _variables(*names: str) -> list[str | None]:
    return [os.environ.get(name) for name in names]


def _first_valid(parse: Callable[[Any], str], candidates: list[Any]) -> str | None:
    for candidate in filter(None, candidates):
        with contextlib.suppress(ValueError):  # such as the location "global"
            return parse(candidate)
    return None


def _read_key_file(path: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(path or "").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _gcloud(section: str, key: str) -> str | None:
    """Returns one of gcloud's settings. It reads the files, since running gcloud takes a second."""
    home = Path(os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud"))
    name = os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME")
    settings = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(OSError, ValueError):
        name = name or (home / "active_config").read_text().strip()
    with contextlib.suppress(configparser.Error, ValueError):
        settings.read(home / "configurations" / f"config_{name or 'default'}", encoding="utf-8-sig")
    return settings.get(section, key, fallback=None)
