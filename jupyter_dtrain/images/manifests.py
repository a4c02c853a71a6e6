"""Models an image as a registry stores it: a manifest, which names a configuration and layers."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

PLATFORM = "linux/amd64"
JOB_FOLDER = "/opt/dtrain/job"  # where an image has its bundle
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
INDEXES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_LAYER_TYPES = {
    OCI_MANIFEST: "application/vnd.oci.image.layer.v1.tar+gzip",
    DOCKER_MANIFEST: "application/vnd.docker.image.rootfs.diff.tar.gzip",
}


@dataclass(frozen=True)
class PackedLayer:
    digest: str
    size: int
    diff_id: str  # the digest before compression


@dataclass(frozen=True)
class Image:
    manifest: Json
    config: Json

    def extended(self, layers: Sequence[PackedLayer], settings: Mapping[str, Any]) -> Image:
        """Returns this image with more layers and settings. It adds no date, so the digest is repeatable."""
        diff_ids = [*self.config["rootfs"]["diff_ids"], *(layer.diff_id for layer in layers)]
        config = self.config | {
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
            "config": {**(self.config.get("config") or {}), **settings},
        }
        if history := self.config.get("history"):  # optional, but must match the layers if it is there
            config["history"] = [*history, *({"created_by": "jupyter-dtrain"} for _ in layers)]
        kind, encoded = self.manifest["mediaType"], encode(config)
        added = [
            {"mediaType": _LAYER_TYPES[kind], "digest": each.digest, "size": each.size} for each in layers
        ]
        manifest = {
            "schemaVersion": 2,
            "mediaType": kind,
            "config": {
                "mediaType": self.manifest["config"]["mediaType"],
                "digest": digest_of(encoded),
                "size": len(encoded),
            },
            "layers": [*self.manifest["layers"], *added],
        }
        return Image(manifest, config)


def platform_of(described: Mapping[str, Any]) -> str:
    """Returns `os/architecture` from an image's configuration, or from a `platform` in an index."""
    return f"{described.get('os')}/{described.get('architecture')}"


def encode(document: Json) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
