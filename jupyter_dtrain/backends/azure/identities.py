"""Chooses a serverless job's managed identity, which can only be a user-assigned one of its workspace."""

from __future__ import annotations

from collections.abc import Mapping

from ...errors import Refused
from .api import Resource


def serverless_identity(
    workspace: Resource, asked: Mapping[str, str] | None, keyless: str | None
) -> dict[str, str] | None:
    """Returns the identity to send. Raises `Refused` if the workspace has none that fits.

    `asked` is from --identity, and `keyless` is a store whose datastore has no secret.
    """
    if "identity" not in workspace:  # Azure will judge
        return dict(asked) if asked else None
    assigned = workspace["identity"].get("userAssignedIdentities") or {}
    primary = (workspace["properties"].get("primaryUserAssignedIdentity") or "").lower()
    in_order = sorted(assigned, key=lambda name: name.lower() != primary)
    clients = [assigned[name]["clientId"].lower() for name in in_order]
    if not clients:
        cause = "--identity asks for one" if asked else f"the job needs one to open {keyless}"
        raise Refused(
            f"The workspace has no user-assigned identity, and {cause}. Serverless compute can't use a "
            "system-assigned one.\nAdd --identity user, or run on a --cluster that has an identity."
        )
    client = (asked or {}).get("client_id", clients[0]).lower()
    if client not in clients:
        raise Refused(
            f"--identity {client} is not assigned to the workspace, so a serverless job can't use it.\n"
            f"Give one of {', '.join(clients)}, or --identity user."
        )
    return {"type": "managed", "client_id": client}
