"""Puts a job's secrets into staging, encrypted. Only the platform's record of the job holds the key."""

from __future__ import annotations

from collections.abc import Mapping

from ...runtime.protocol.launch import TOKEN_VARIABLE
from ..base import AttemptPaths
from ..staging import Staging
from .bootstrap import SECRETS_KEY
from .client import AttemptNotes
from .encryption import encrypt, new_key


def stage_secrets(paths: AttemptPaths, staging: Staging, secrets: Mapping[str, str]) -> dict[str, str]:
    """Stages the secrets with a new token, and returns the variables with which a node reads them.

    A second call changes neither, since the platform may have the job from a submit whose reply was lost.
    """
    notes = AttemptNotes(paths.private / "secrets.json")
    if is_new := not notes.get("key"):
        notes.remember(key=new_key())
    if is_new or not staging.secrets.exists():
        staging.secrets.write(encrypt({**secrets, TOKEN_VARIABLE: new_key()}, notes.get("key")))
    return {SECRETS_KEY: notes.get("key")}
