"""Declares the flags of the backend `ray`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...errors import Refused
from ...spec import values
from ...spec.flags import flag
from ..host import local_file

SECONDS_TO_SAVE = 660  # a minute more than the controller gives a stopped node


def address(value: Any) -> str:
    text = values.text(value).strip()
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme == "ray" or text == "auto":
        raise ValueError("that is for ray.init(). Give the dashboard's address, such as http://head:8265.")
    if url.username or url.password or url.query:
        raise ValueError("expected an address with no password or query. A token goes in --token.")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or " " in text:
        raise ValueError("expected the dashboard's address, such as http://head:8265.")
    port = "" if url.port or "://" in text else ":8265"
    return f"{url.scheme}://{url.netloc}{port}{url.path.rstrip('/')}"


@dataclass(frozen=True, repr=False)  # a repr would show the token
class RayOptions:
    address: str | None = flag(
        "URL",
        "The cluster's dashboard, with any path prefix. Default: a private cluster on this machine.",
        parse=address,
        private=True,
    )
    token: str | None = flag(
        "TOKEN",
        "The cluster's token. It is never stored. Default: $RAY_AUTH_TOKEN.",
        credential="RAY_AUTH_TOKEN",
    )
    token_file: str | None = flag(
        "FILE",
        "A file that holds the token, and is read again for each request. It overrides --token.",
        parse=local_file,
        path=True,
    )
    ca: str | None = flag(
        "FILE", "The certificate of the dashboard's authority.", parse=local_file, path=True
    )
    spare_head: bool = flag("", "Keep ranks off the cluster's head node.", False)
    start_timeout: float = flag(
        "DURATION",
        "How long a retry waits for the cluster to replace what it has lost. Default: 30m.",
        1800,
        parse=values.positive_duration,
    )
    poll: float = flag(
        "DURATION",
        "The longest time between two checks of the job. Default: 2s.",
        2.0,
        parse=values.positive_duration,
    )

    def headers(self) -> dict[str, str]:
        try:
            token = Path(self.token_file).read_text(errors="replace") if self.token_file else self.token
        except OSError as error:
            raise Refused(f"--token-file {self.token_file} can't be read: {error.strerror}.") from None
        return {"Authorization": f"Bearer {token.strip()}"} if token else {}
