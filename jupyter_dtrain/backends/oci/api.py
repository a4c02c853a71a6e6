"""Wraps Oracle's SDK for Data Science and Logging. Replies are plain JSON, and errors are `ApiError`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import oci

from ...storage import oci_login
from ..batch.client import ApiError, Resource, ignoring

_READ_TIMEOUT = 60
_LOG_WINDOW = timedelta(days=13)  # a log search may span 14 days at most
_LOG_LINES = 200


class Api:
    """Calls Data Science and Logging with one login."""

    def __init__(self, login: Mapping[str, str], endpoint: str | None) -> None:
        # Put the login in the environment, so that the bucket's store uses the same one.
        for name in (*oci_login.VARIABLES.values(), "OCI_CONFIG_FILE"):
            os.environ.pop(name, None)
        os.environ.update({oci_login.VARIABLES[key]: value for key, value in login.items()})
        if endpoint:
            os.environ[oci_login.ENDPOINT_VARIABLE] = endpoint
        self._endpoint = endpoint
        self._clients: dict[Any, Any] = {}

    @functools.cached_property
    def identity(self) -> oci_login.OciIdentity:
        return oci_login.connect()

    def call(self, method: str, *arguments: Any, **more: Any) -> Any:
        """Calls a method of the SDK's `DataScienceClient`, and returns the reply's body."""
        return self._send(oci.data_science.DataScienceClient, method, *arguments, **more).data

    def try_call(self, method: str, *arguments: Any, **more: Any) -> bool:
        """Makes a `call`, and returns False if OCI has no such resource."""
        with ignoring(404):
            self.call(method, *arguments, **more)
            return True
        return False

    def listed(self, method: str, compartment: str, **filters: Any) -> Iterator[Resource]:
        while True:
            reply = self._send(oci.data_science.DataScienceClient, method, compartment, limit=100, **filters)
            yield from reply.data
            if not reply.next_page:
                return
            filters["page"] = reply.next_page

    def last_log_lines(self, run: Resource) -> list[str]:
        """Returns the last lines that have reached the run's log, in the order in which they were written."""
        log, now = run["logDetails"], datetime.now(UTC)
        scope = f"{run['compartmentId']}/{log['logGroupId']}/{log['logId']}"
        start = max(datetime.fromisoformat(run["timeAccepted"]) - timedelta(minutes=1), now - _LOG_WINDOW)
        search = {
            "timeStart": start,
            "timeEnd": now + timedelta(minutes=1),
            "searchQuery": f"search \"{scope}\" | where source = '*{run['id']}' | sort by datetime desc",
        }
        reply = self._send(oci.loggingsearch.LogSearchClient, "search_logs", search, limit=_LOG_LINES)
        records = [each["data"]["logContent"] for each in reply.data.get("results") or ()]
        once = {record["id"]: record for record in reversed(records)}.values()
        return [str(each["data"].get("message", "")) for each in sorted(once, key=lambda each: each["time"])]

    def _send(self, kind: Any, method: str, *arguments: Any, **more: Any) -> Any:
        if kind not in self._clients:
            self._clients[kind] = self.identity.client(kind, self._endpoint, _READ_TIMEOUT)
        try:
            return getattr(self._clients[kind], method)(*arguments, **more)
        except oci.exceptions.ServiceError as error:
            message = " ".join(str(error.message or error.code or f"status {error.status}").split())
            if error.status == 401:
                message = f"OCI does not accept the credentials: {message}\n{self.identity.sign_in}"
                self._clients.clear()
                del self.identity  # the next call finds a token that has been renewed
            raise ApiError(message, error.status, error.code or "") from None
        except oci.exceptions.BaseRequestException as error:
            cause = str(error.args[0] if error.args else error)[:300]
            raise ApiError(f"OCI can't be reached in {self.identity.region}: {cause}") from None
