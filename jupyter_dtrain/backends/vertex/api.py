"""Wraps Google's SDK, over REST. Only the follower and short-lived processes import this module.

Jobs and models go in and out as the API's own JSON, and every error comes out as an `ApiError`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import google.auth
import google.auth.exceptions
import google.auth.transport.requests
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials
from google.cloud import aiplatform_v1
from google.protobuf import json_format

from ...errors import DTrainError, Refused
from ...storage.hosts import is_loopback
from ..batch.client import ApiError, Resource, ignoring
from ..batch.options import ID_TAG
from . import errors
from .options import CREDENTIALS_VARIABLE

_TIMEOUT = 60  # seconds; the SDK has no default timeout
_MOST_PAGES = 3  # the first page of a log may be empty
_LOG_IN = "Log in with: gcloud auth application-default login"


class NoCredentials(DTrainError):
    """Raised when no credentials or no project are configured on this machine."""


class Api:
    """Calls Vertex AI and Cloud Logging in one project and region."""

    def __init__(self, project: str | None, region: str, endpoint: str | None, key_file: str | None) -> None:
        self._project, self.region, self._endpoint = project, region, endpoint
        if key_file:  # set in the environment, so that the bucket's driver uses the same file
            os.environ[CREDENTIALS_VARIABLE] = key_file

    @functools.cached_property
    def _identity(self) -> tuple[Any, str | None]:
        if is_loopback(self._endpoint):  # a token must never go to an emulator
            return AnonymousCredentials(), None
        try:
            credentials, project = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        except google.auth.exceptions.DefaultCredentialsError as error:
            raise NoCredentials(
                f"Google has no credentials here ({str(error).partition('. ')[0]}). {_LOG_IN}"
            ) from None
        return credentials, project

    @property
    def project(self) -> str:
        if project := self._project or self._identity[1]:
            return project
        raise NoCredentials(
            "No Google Cloud project is set. Add --project ID, or: gcloud config set project ID"
        )

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    def account(self) -> str:
        """Checks that the credentials work, and returns whose they are."""
        if self.token() is None:
            return "none, for an emulator"
        return str(getattr(self._identity[0], "service_account_email", "a user's own"))

    def token(self) -> str | None:
        credentials = self._identity[0]
        if not credentials.valid:
            with self._calling():
                credentials.refresh(google.auth.transport.requests.Request())
        return str(credentials.token) if credentials.token else None

    def explain(self, error: ApiError) -> str | None:
        """Returns an error of this API with advice, or None if trying again may help."""
        return errors.refusal(error.status, str(error), self.project, self.region)

    # Jobs

    def create_job(self, job: Mapping[str, Any]) -> Resource:
        message = _parse(aiplatform_v1.CustomJob, job)
        with self._calling():
            created = self._jobs.create_custom_job(parent=self.parent, custom_job=message, timeout=_TIMEOUT)
        return _plain(created)

    def get_job(self, name: str) -> Resource:
        with self._calling():
            return _plain(self._jobs.get_custom_job(name=name, timeout=_TIMEOUT))

    def find_jobs(self, attempt_id: str | None = None, most: int = 100) -> list[Resource]:
        """Returns the jobs that are labelled with this attempt's id, or with any id of ours."""
        wanted = f"labels.{ID_TAG}={attempt_id}" if attempt_id else f"labels.{ID_TAG}:*"
        with self._calling():
            query = {"parent": self.parent, "filter": wanted, "page_size": 100}
            jobs = self._jobs.list_custom_jobs(query, timeout=_TIMEOUT)
            return list(map(_plain, itertools.islice(jobs, most)))

    def cancel_job(self, name: str) -> None:
        with ignoring(400, 404), self._calling():  # the job has ended already
            self._jobs.cancel_custom_job(name=name, timeout=_TIMEOUT)

    def delete_job(self, name: str) -> None:
        with ignoring(404), self._calling():
            self._jobs.delete_custom_job(name=name, timeout=_TIMEOUT)

    def last_log_lines(self, job: Resource, *, service_only: bool = False) -> list[tuple[str, str]]:
        """Returns (task, text) pairs, oldest first, from one page: a project may read 60 pages a minute."""
        from google.cloud import logging_v2

        options = {"api_endpoint": self._endpoint} if is_loopback(self._endpoint) else None
        client = logging_v2.Client(
            project=self.project, credentials=self._identity[0], _use_grpc=False, client_options=options
        )
        terms = ['resource.type="ml_job"', f'resource.labels.job_id="{job["name"].rpartition("/")[2]}"']
        terms.append(f'timestamp>="{job["createTime"]}"')
        if service_only:
            terms.append('resource.labels.task_name="service"')
        body: dict[str, Any] = {"resourceNames": [f"projects/{self.project}"], "filter": " AND ".join(terms)}
        body |= {"orderBy": "timestamp desc", "pageSize": 500}
        with self._calling():  # list_entries would fetch page after page, with no timeout
            for _ in range(_MOST_PAGES):
                page = client._connection.api_request("POST", "/entries:list", data=body, timeout=_TIMEOUT)
                if page.get("entries") or "nextPageToken" not in page:
                    break
                body["pageToken"] = page["nextPageToken"]
        entries = {
            (each.get("timestamp", ""), each.get("insertId", "")): each for each in page.get("entries", ())
        }
        return [
            (each["resource"]["labels"].get("task_name", ""), str(text).rstrip())
            for _, each in sorted(entries.items())
            if (text := each.get("textPayload") or each.get("jsonPayload", {}).get("message"))
        ]

    # Models

    def upload_model(self, model: Mapping[str, Any]) -> str:
        call = {"parent": self.parent, "model": _parse(aiplatform_v1.Model, model)}
        with self._calling():
            done = self._models.upload_model(call, timeout=_TIMEOUT).result(timeout=1800)
        return f"{done.model}@{done.model_version_id}"

    def find_models(self, attempt_id: str) -> list[Resource]:
        with self._calling():
            wanted = {"parent": self.parent, "filter": f"labels.{ID_TAG}={attempt_id}"}
            return [_plain(model) for model in self._models.list_models(wanted, timeout=_TIMEOUT)]

    def delete_model(self, name: str) -> None:
        with ignoring(404), self._calling():
            self._models.delete_model(name=name, timeout=_TIMEOUT).result(timeout=600)

    @functools.cached_property
    def _jobs(self) -> Any:
        return self._client(aiplatform_v1.JobServiceClient)

    @functools.cached_property
    def _models(self) -> Any:
        return self._client(aiplatform_v1.ModelServiceClient)

    def _client(self, kind: Any) -> Any:
        options = {"api_endpoint": self._endpoint or f"{self.region}-aiplatform.googleapis.com"}
        return kind(transport="rest", credentials=self._identity[0], client_options=options)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Turns the SDK's errors in the block into `ApiError`."""
        try:
            yield
        except (GoogleAPICallError, OSError, google.auth.exceptions.GoogleAuthError) as cause:
            error = _translated(cause)
            if error.status in (401, 403):  # the user may log in again, which replaces the credentials' file
                for cached in ("_identity", "_jobs", "_models"):
                    vars(self).pop(cached, None)
            raise error from None


def _translated(error: Exception) -> ApiError:
    if isinstance(error, GoogleAPICallError):
        # The message starts with the method and address, which say nothing to a user.
        message = re.sub(r"^(GET|POST|DELETE) .*?: ", "", error.message)
        return ApiError(f"{message} {_LOG_IN}" if error.code == 401 else message, int(error.code or 500))
    if isinstance(error, OSError | google.auth.exceptions.TransportError):
        return ApiError(f"Vertex did not answer ({type(error).__name__})", code=type(error).__name__)
    return ApiError(f"the credentials could not be renewed ({str(error)[:200]}). {_LOG_IN}", 401)


def _parse(kind: Any, fields: Mapping[str, Any]) -> Any:
    try:
        return kind.wrap(json_format.ParseDict(fields, kind.pb()()))
    except json_format.ParseError as error:
        raise Refused(
            f"Google's SDK can't express the request: {str(error).splitlines()[0]}\n"
            "Upgrade it: pip install --upgrade google-cloud-aiplatform"
        ) from None


def _plain(message: Any) -> Resource:
    return dict(json_format.MessageToDict(type(message).pb(message)))
