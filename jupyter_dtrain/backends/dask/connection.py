"""Connects the follower to a Dask scheduler, with advice for each way in which connecting can fail."""

from __future__ import annotations

import asyncio
import json
import socket
import ssl
import threading
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...errors import DTrainError, Refused
from ...runtime.cluster.dask.rpc import Forbidden, RpcConnection, RpcError
from .options import DaskOptions

OLDEST = "2024.1"  # the oldest Dask that a cluster may have
_SECONDS_A_CALL = 300


class Unreachable(Refused):
    """Raised when nothing answers at the scheduler's address."""


class Connection:
    """Calls a `SchedulerService`, from any thread. It is no Dask `Client`, so versions need not match."""

    def __init__(self, options: DaskOptions) -> None:
        self._options = options
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()
        self._rpc: RpcConnection | None = None
        self.address = options.url or str(options.scheduler_file)

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls the service. Raises `Refused` on failure, or `DTrainError` if the outcome is unknown."""
        with self._lock:
            self._rpc = self._rpc or self._loop.run_until_complete(self._open())
            try:
                call = asyncio.wait_for(self._rpc.call(method, *arguments), _SECONDS_A_CALL)
                return self._loop.run_until_complete(call)
            except OSError:
                self._rpc = None
                raise DTrainError(f"The connection to the scheduler at {self.address} broke.") from None
            except RpcError as error:
                raise Refused(
                    f"The scheduler at {self.address} failed: {error}\nCheck its disk and log."
                ) from None

    async def _open(self) -> RpcConnection:
        self.address, seconds = self._find_address(), self._options.connect_timeout
        arguments = {**self._security(), "timeout": seconds}
        try:
            return await asyncio.wait_for(
                RpcConnection.open(self.address, arguments, "scheduler_service:SchedulerService"), 3 * seconds
            )
        except Exception as error:
            raise _explain(self.address, error) from None

    def _find_address(self) -> str:
        if self._options.url:
            return self._options.url
        path = self._options.scheduler_file
        try:
            return str(json.loads(Path(str(path)).read_bytes())["address"])
        except (OSError, ValueError, LookupError, TypeError):
            raise Unreachable(
                f"--scheduler-file {path} names no scheduler.\nCheck that its scheduler still runs."
            ) from None

    def _security(self) -> dict[str, Any]:
        """Returns the TLS arguments. What the flags leave out comes from Dask's own configuration."""
        from distributed import Security

        options = self._options
        given = {"tls_ca_file": options.ca, "tls_client_cert": options.cert, "tls_client_key": options.key}
        security = Security(**{name: path for name, path in given.items() if path})
        try:
            arguments: dict[str, Any] = security.get_connection_args("client")
        except OSError as error:
            raise Refused(
                f"--ca, --cert and --key can't be used: {error}\n"
                "Each is a PEM file, and the key must be the certificate's own."
            ) from None
        if self.address.startswith("tls://") and not arguments["ssl_context"]:
            raise Refused(f"{self.address} needs TLS.\nGive --ca, --cert and --key.")
        if arguments["require_encryption"] and not self.address.startswith("tls://"):
            raise Refused(f"{self.address} is not encrypted, yet TLS is asked for.\nGive a tls:// address.")
        return arguments


def _explain(address: str, error: Exception) -> Refused:
    scheduler, cause = f"The scheduler at {address}", _root_of(error)
    if isinstance(error, Forbidden):
        return Refused(
            f"{scheduler} is set to run no client's code: {error}\nAsk its owner to allow pickles, "
            "and to take run_function out of distributed.scheduler.blocked-handlers."
        )
    if isinstance(error, RpcError):
        return Refused(f"{scheduler} can't run a job: {error}\nIt needs Dask {OLDEST} or later.")
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Refused(
            f"{scheduler} is not trusted: {cause.verify_message}.\nCheck that --ca is its authority."
        )
    if why := _why_unreachable(address):
        return Unreachable(f"{scheduler} can't be reached: {why}.\nCheck --address, and that it is running.")
    if address.startswith("tls://"):
        return Refused(
            f"{scheduler} turned down your certificate, or does not speak TLS.\n"
            "Check that --cert is current and signed by the cluster's authority, and the scheme of --address."
        )
    return Refused(
        f"{address} does not answer as a Dask scheduler does.\nIf it uses TLS, write tls:// and give "
        f"--ca, --cert and --key. Otherwise check the port, and that it has Dask {OLDEST} or later."
    )


def _root_of(error: BaseException) -> BaseException:
    cause = getattr(error, "real_error", None) or error.__cause__  # Tornado sets `real_error`
    return _root_of(cause) if cause else error


def _why_unreachable(address: str) -> str:
    """Returns why a plain socket can't connect, or "". Dask's own error is often only a timeout."""
    url = urlsplit(address)
    try:
        socket.create_connection((url.hostname, url.port or 0), timeout=3).close()
    except OSError as error:
        return (error.strerror or "it timed out").lower()
    return ""
