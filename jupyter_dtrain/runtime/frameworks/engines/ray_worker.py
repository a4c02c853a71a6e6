"""Lets Ray Train work without a dashboard. Each of Ray's worker processes imports this as it starts."""

from __future__ import annotations

from typing import Any

from ...system.import_hooks import when_imported


def _do_without_dashboard(train: Any) -> None:
    """Replaces Train's check on its controller, which would ask the dashboard and print a traceback."""

    def is_actor_alive(actor_id: str, timeout: float) -> bool:
        from ray._private.state import state

        return bool(state.actor_table(actor_id).get("State", "DEAD") != "DEAD")

    train.is_actor_alive = is_actor_alive


when_imported("ray.train.v2._internal.state.util", _do_without_dashboard)
