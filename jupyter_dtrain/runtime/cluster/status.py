"""Defines the files that a controller adds to the layout of `output.store`, in the job's folder."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

ARCHIVE = "job.tar"  # holds bundle/, launch.json, job.json and data/
STATUS = "status.json"  # holds the latest `ControllerStatus`


@dataclass
class ControllerStatus:
    """Holds what the controller knows of the job beyond the agents' events."""

    activity: str = ""
    exited: dict[str, str] = field(default_factory=dict)  # by node: how its agent failed, or ""
    error: str = ""
    cancelled: bool = False
    finished: bool = False  # the store is complete
    sending: bool = False  # files have lately been on their way from the nodes

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()
