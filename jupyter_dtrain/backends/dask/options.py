"""Declares the flags of the backend `dask`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ...spec import values
from ...spec.flags import flag

_DEFAULT_PORT = 8786


def _address(value: Any) -> str:
    text = values.text(value).strip()
    scheme, _, place = text.rpartition("://")
    if scheme.startswith("http"):
        raise ValueError(
            f"that is a dashboard. Give the scheduler's address, such as tcp://HOST:{_DEFAULT_PORT}."
        )
    try:
        url = urlsplit(f"//{place.rstrip('/')}")
        port = url.port or _DEFAULT_PORT
        valid = scheme in ("", "tcp", "tls") and url.hostname and not (url.username or url.path or url.query)
    except ValueError:
        valid = False
    if not valid or " " in place:
        raise ValueError("expected tcp://HOST:PORT or tls://HOST:PORT.")
    host = f"[{url.hostname}]" if ":" in str(url.hostname) else url.hostname
    return f"{scheme}://{host}:{port}".removeprefix("://")


@dataclass(frozen=True)
class DaskOptions:
    address: str | None = flag(
        "URL",
        "The scheduler, as tcp://HOST:PORT or tls://HOST:PORT. Default: a private cluster.",
        parse=_address,
    )
    scheduler_file: str | None = flag(
        "FILE", "In place of --address, the file that the scheduler wrote its address to.", path=True
    )
    ca: str | None = flag("FILE", "The certificate of the cluster's authority, for TLS.", path=True)
    cert: str | None = flag("FILE", "Your certificate, for TLS.", path=True)
    key: str | None = flag("FILE", "Its private key, unless --cert holds that too.", path=True)
    connect_timeout: float = flag(
        "DURATION",
        "How long to try to reach the scheduler. Default: 10s.",
        10,
        parse=values.positive_duration,
    )
    worker_wait: float | None = flag(
        "DURATION",
        "How long a cluster with too few workers has to grow. Default: 30s, or 15m if it is adaptive.",
        parse=values.positive_duration,
    )
    keep: float = flag(
        "DURATION",
        "How long the scheduler keeps a finished job's output. Default: 7d.",
        7 * 24 * 3600,
        parse=values.positive_duration,
    )

    @property
    def private(self) -> bool:
        return not (self.address or self.scheduler_file)

    @property
    def url(self) -> str | None:
        """Returns the address with a scheme, which defaults to tls if a certificate is given, else tcp."""
        if not self.address or "://" in self.address:
            return self.address
        return f"{'tls' if self.ca or self.cert else 'tcp'}://{self.address}"

    def problems(self) -> Iterator[str]:
        tls = {"ca": self.ca, "cert": self.cert, "key": self.key}
        for name, path in {**tls, "scheduler-file": self.scheduler_file}.items():
            if path and not os.path.isfile(path):
                yield f"--{name} {path}: there is no such file."
        given = ", ".join(f"--{name}" for name, path in tls.items() if path)
        if self.address and self.scheduler_file:
            yield "--address and --scheduler-file both name a scheduler. Give one of them."
        if given and self.private:
            yield f"{given}: a private cluster makes its own certificates. Add --address, or leave that out."
        elif given and (self.url or "").startswith("tcp://"):
            yield f"{given}: {self.url} is not encrypted. Write tls:// in --address, or leave that out."
