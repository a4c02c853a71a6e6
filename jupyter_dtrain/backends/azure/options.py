"""Declares Azure's flags, and finds the workspace that they or a config.json name. It needs no network."""

from __future__ import annotations

import contextlib
import json
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...errors import Refused
from ...spec import values
from ...spec.flags import flag
from ...spec.pool import MOST_NODES
from ..batch.options import poll_flag
from ..host import local_file

_GUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"


cluster_name = values.matching(
    r"[A-Za-z][A-Za-z0-9-]{0,30}[A-Za-z0-9]",
    "2 to 32 letters, digits and -, with a letter first and no - last",
)


def checked_cluster(name: str) -> str:
    try:
        return cluster_name(name)
    except ValueError as error:
        raise Refused(f"The cluster's name, {name}: {error}") from None


_SCOPE = {  # a parser for each key of config.json
    "subscription_id": values.matching(
        _GUID, "a subscription's id, as `az account show --query id` prints it"
    ),
    "resource_group": values.matching(r"[\w().-]{0,89}[\w()-]", "up to 90 letters, digits and _().-"),
    "workspace_name": values.matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,32}", "up to 33 letters, digits, _ and -"),
}


def _endpoint(value: Any) -> str:
    url = urlsplit(text if "://" in (text := values.text(value)) else f"https://{text}")
    if url.scheme != "https" or not url.hostname or url.username:
        raise ValueError("expected an https:// address.")
    return f"https://{url.netloc}"


@dataclass(frozen=True)
class Scope:
    """Names a workspace. An unknown part is in angle brackets, which only a dry run accepts."""

    subscription: str
    group: str
    workspace: str

    @classmethod
    def at(cls, path: str) -> Scope:
        parts = path.split("/")
        return cls(parts[2], parts[4], parts[8])

    @property
    def path(self) -> str:
        return (
            f"/subscriptions/{self.subscription}/resourceGroups/{self.group}"
            f"/providers/Microsoft.MachineLearningServices/workspaces/{self.workspace}"
        )

    @property
    def group_flags(self) -> str:
        """Returns the flags that select the resource group in an `az` command."""
        group = f"'{self.group}'" if "(" in self.group or ")" in self.group else self.group
        return f"--resource-group {group} --subscription {self.subscription}"

    def require(self) -> Scope:
        if missing := [f"--{part[1:-1]}" for part in astuple(self) if part.startswith("<")]:
            raise Refused(
                f"Azure needs a workspace.\nAdd {', '.join(missing)}, or put the workspace's config.json "
                "in this folder or above it."
            )
        return self


@dataclass(frozen=True)
class AzureOptions:
    subscription: str | None = flag("ID", "Default: from config.json.", parse=_SCOPE["subscription_id"])
    resource_group: str | None = flag("NAME", "Default: from config.json.", parse=_SCOPE["resource_group"])
    workspace: str | None = flag("NAME", "Default: from config.json.", parse=_SCOPE["workspace_name"])
    workspace_config: str | None = flag(
        "FILE", "The workspace's config.json. Default: the nearest, from this folder up.", path=True
    )
    cluster: str | None = flag("NAME", "Use this compute cluster. Default: serverless.", parse=cluster_name)
    min_nodes: int = flag(
        "N",
        "For `cluster up`: nodes that stay up, and are billed. Default: 0.",
        0,
        parse=values.whole_number(0, MOST_NODES),
    )
    max_nodes: int | None = flag(
        "N", "For `cluster up`: how far it grows. Default: --nodes.", parse=values.whole_number(1, MOST_NODES)
    )
    idle_time: float = flag(
        "DURATION",
        "For `cluster up`: how long an idle node stays. Default: 2m.",
        120,
        parse=values.positive_duration,
    )
    experiment: str = flag(
        "NAME",
        "What the studio lists the job under. Default: dtrain.",
        "dtrain",
        parse=values.matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,254}", "letters, digits, _ and -"),
    )
    identity: str | None = flag(
        "WHO",
        "Who the job opens stores as: user, managed, or a managed identity's client id.",
        parse=values.matching(f"user|managed|{_GUID}", "user, managed, or a client id"),
        choices=("user", "managed"),
    )
    python: str | None = flag(
        "PATH",
        "The ranks' interpreter. Default: the kernel's; in an image, python3.",
        parse=values.matching(r"[^{}\n]+", "a path without braces, which Azure would expand"),
    )
    token_file: str | None = flag(
        "FILE",
        "Holds an access token, and may be renewed. Default: as `az login` or the machine.",
        parse=local_file,
        path=True,
    )
    endpoint: str | None = flag(
        "URL", "An emulator's address, in place of the management API's.", parse=_endpoint
    )
    poll: float = poll_flag()

    def scope(self) -> Scope:
        given = (self.subscription, self.resource_group, self.workspace)
        config = {} if all(given) else self._config()
        unknown = ("<subscription>", "<resource-group>", "<workspace>")
        return Scope(
            *(own or config.get(key, blank) for own, key, blank in zip(given, _SCOPE, unknown, strict=True))
        )

    def _config(self) -> dict[str, str]:
        if self.workspace_config:
            if (config := _read_config(Path(self.workspace_config).expanduser())) is None:
                raise Refused(
                    f"--workspace-config: {self.workspace_config} is missing, or is not a workspace's "
                    "config.json. The studio's workspace menu downloads one."
                )
            return config
        folders = (Path.cwd(), *Path.cwd().parents)
        files = (folder / name for folder in folders for name in ("config.json", ".azureml/config.json"))
        return next(filter(None, map(_read_config, files)), {})


def _read_config(file: Path) -> dict[str, str] | None:
    """Reads a workspace's config.json. Returns None for any other file of that name, such as a model's."""
    content = None
    with contextlib.suppress(OSError, ValueError):
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict) or "workspace_name" not in content:
        return None
    config: dict[str, str] = {}
    for key, parse in _SCOPE.items():
        try:
            config |= {key: parse(content[key])} if content.get(key) else {}
        except ValueError as error:
            raise Refused(f"{file}: {key}: {error}") from None
    return config
