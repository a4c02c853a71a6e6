"""Declares OCI's flags, and finds the defaults of Oracle's own tools. Nothing here needs the network."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...spec import values
from ...spec.flags import flag
from ...storage.oci_login import AUTHS, CONFIG_FILE, SESSION_TOKEN, settings_in
from ..batch.options import ID_TAG, STAGING_TAG, api_address, poll_flag
from ..host import local_file

URI = re.compile(r"oci://(?P<bucket>\w[\w.-]*)@(?P<namespace>\w[\w.-]*)(?:/(?P<key>.*))?", re.ASCII | re.S)


def _ocid(*kinds: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        found = re.fullmatch(r"ocid1\.(\w+)\.\w+\.[\w-]*(\.[\w-]*)?\.\w+", values.text(value).strip(), re.A)
        if not found:
            raise ValueError(f"that is a malformed OCID. Copy the whole of it: ocid1.{kinds[0]}.oc1.….")
        if found[1] not in kinds:
            raise ValueError(f"that is the OCID of a {found[1]}. Give one that starts ocid1.{kinds[0]}.")
        return found[0]

    return parse


def _tag(item: Any) -> tuple[str, str]:
    key, _, value = values.partition(item)
    if not re.fullmatch(r"[!-\-/-~]{1,100}", str(key)) or len(str(value)) > 256:
        raise ValueError("expected KEY=VALUE, of up to 100 and 256 characters, with no dot or space in KEY.")
    if str(key).lower() in (ID_TAG, STAGING_TAG):
        raise ValueError(f"{key} is how the job is found again. Choose another key.")
    return str(key), str(value)


@dataclass(frozen=True)
class OciOptions:
    project: str | None = flag(
        "OCID", "The Data Science project. Default: a notebook session's.", parse=_ocid("datascienceproject")
    )
    compartment: str | None = flag("OCID", "Default: the project's.", parse=_ocid("compartment", "tenancy"))
    subnet: str | None = flag("OCID", "Default: a network that OCI manages.", parse=_ocid("subnet"))
    log_group: str | None = flag("OCID", "Also send the log to OCI Logging.", parse=_ocid("loggroup"))
    log: str | None = flag("OCID", "A log in that group. Default: a new one.", parse=_ocid("log"))
    region: str | None = flag(
        "REGION",
        "Default: $OCI_CLI_REGION, else the credentials'.",
        parse=values.matching(r"(?a)[a-z]+(-[a-z0-9]+)+-\d+", "a region's full name, such as us-ashburn-1"),
    )
    auth: str | None = flag(
        "KIND",
        f"{', '.join(AUTHS)}. Default: whichever is there.",
        parse=values.one_of(AUTHS, aliases={"api-key": CONFIG_FILE, "security-token": SESSION_TOKEN}),
        choices=AUTHS,
    )
    oci_config: str | None = flag("FILE", "The config file. Default: ~/.oci/config.", path=True)
    oci_profile: str | None = flag("NAME", "A profile of that file. Default: DEFAULT.")
    conda: str | None = flag(
        "SLUG_OR_URI",
        "A service conda environment, or a published one. Default: General Machine Learning.",
        parse=values.matching(
            r"(?a)[\w.-]+|oci://\w[\w.-]*@\w[\w.-]*/.+",
            "an environment's slug, or oci://BUCKET@NAMESPACE/PATH",
        ),
    )
    sync_to: str | None = flag(
        "URI",
        "Also keep the job's files here, under its id.",
        parse=values.matching(f"(?a){URI.pattern}", "oci://BUCKET@NAMESPACE/PATH"),
    )
    sync_every: float = flag(
        "DURATION",
        "How often a running job's files are synced. Default: 60s.",
        60,
        parse=values.positive_duration,
    )
    tag: Mapping[str, str] = flag("K=V", "Give the job a free-form tag.", parse=_tag, kind="mapping")
    python: str | None = flag("PATH", "The ranks' interpreter. Default: the environment's or image's.")
    endpoint: str | None = flag(
        "URL", "One address for all of OCI's services, such as an emulator's.", parse=api_address
    )
    poll: float = poll_flag()

    def known_project(self) -> str | None:
        return self.project or os.environ.get("PROJECT_OCID")

    def login(self) -> dict[str, str]:
        """Returns where the credentials are, as `storage.oci_login` takes it. The result holds no secret."""
        given = {
            "auth": self.auth,
            "file": self.oci_config,
            "profile": self.oci_profile,
            "region": self.region,
        }
        settings = settings_in(os.environ) | {key: value for key, value in given.items() if value}
        if "file" in settings:
            settings["file"] = local_file(settings["file"])
        return settings
