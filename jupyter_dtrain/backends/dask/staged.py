"""Finds a Dask job's place in --staging, from the folder that the job's request names."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...errors import Refused
from ...storage import StorageError
from ..base import AttemptPaths, ProgressFn, Request
from ..cluster import ClusterAttempt
from ..private_cluster import PrivateAttempt
from ..staging import Staging


def staging_of(paths: AttemptPaths, request: Request) -> Staging | None:
    if not request["staging"]:
        return None
    # In format 1 the path did not end in `out`.
    if not (
        found := re.fullmatch(rf"(.+)/dtrain/jobs/{re.escape(paths.id)}/\w+", request["staging"], re.DOTALL)
    ):
        raise Refused(
            f"Job {paths.id} claims {request['staging']}, which no job's --staging could be. "
            "Its record was altered, so it is not taken over."
        )
    return Staging(found[1], paths.id)


class DaskAttempt(ClusterAttempt):
    @property
    def staging(self) -> Staging | None:
        return staging_of(self.paths, self.request)

    def _claim_staging(self) -> dict[str, str]:
        """Returns the checkpoint's references in --staging. Raises `Refused` if the bucket is unwritable."""
        try:
            return self.staging.reference_checkpoint(self.paths) if self.staging else {}
        except StorageError as error:
            raise Refused(f"--staging can't be written. {error}") from None


class PrivateDaskAttempt(PrivateAttempt, DaskAttempt):
    def submit(self, secrets: Mapping[str, str], progress: ProgressFn) -> None:
        self._claim_staging()  # so that an unusable bucket is refused before the cluster starts
        super().submit(secrets, progress)
