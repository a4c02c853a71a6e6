"""A job's secrets: encrypted in staging while it runs, with the key in the platform's record of it."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ... import storage
from ...runtime.protocol.launch import TOKEN_VARIABLE
from ...snapshot import State
from ..base import AttemptPaths
from ..staging import Staging
from .attempt_notes import AttemptNotes
from .bootstrap import SECRETS_KEY
from .encryption import encrypt, new_key


def stage_secrets(paths: AttemptPaths, staging: Staging, secrets: Mapping[str, str]) -> dict[str, str]:
    """Puts them in staging, with a new token. Returns the variables with which a node reads them.

    A second call changes neither, since the platform may have the job from a submit whose reply was lost.
    """
    memo = AttemptNotes(paths.private / "secrets.json")
    if is_new := not memo.get("key"):
        memo.remember(key=new_key())
    if is_new or not staging.secrets.exists():
        staging.secrets.write(encrypt({**secrets, TOKEN_VARIABLE: new_key()}, memo.get("key")))
    return {SECRETS_KEY: memo.get("key")}


def remove_secrets_of_ended(found: Sequence[Mapping[str, Any]]) -> None:
    """Removes what is left of those jobs' secrets, as far as we may. `found` is from `discover`."""
    running = {each["record"]["id"] for each in found if not State(each["state"]).finished}
    ended: defaultdict[str, set[str]] = defaultdict(set)
    for each in found:
        ended[each["record"]["request"]["_staging"]].add(each["record"]["id"])
    for uri, ids in ended.items():
        with contextlib.suppress(storage.StorageError):
            for job_id in Staging.jobs_with_secrets(uri) & (ids - running):
                Staging(uri, job_id).secrets.remove()
