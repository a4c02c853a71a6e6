"""A Dask job's place in --staging. Its request names the job's own folder there."""

from __future__ import annotations

import re

from ...errors import Refused
from ...storage import StorageError
from ..base import AttemptPaths, Request
from ..staging import Staging


def staging_of(paths: AttemptPaths, request: Request) -> Staging | None:
    if not request["staging"]:
        return None
    # Format 1 had another last part than `out`.
    if not (
        found := re.fullmatch(rf"(.+)/dtrain/jobs/{re.escape(paths.id)}/\w+", request["staging"], re.DOTALL)
    ):
        raise Refused(
            f"Job {paths.id} claims {request['staging']}, which no job's --staging could be. "
            "Its record was altered, so it is not taken over."
        )
    return Staging(found[1], paths.id)


def claim_staging(paths: AttemptPaths, request: Request) -> dict[str, str]:
    """Returns what `Staging.reference_checkpoint` does. Its write shows early if the bucket is unusable."""
    try:
        return staging.reference_checkpoint(paths) if (staging := staging_of(paths, request)) else {}
    except StorageError as error:
        raise Refused(f"--staging can't be written. {error}") from None
