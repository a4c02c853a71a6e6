"""All that an agent does about checkpoints, put together."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..events import EventWriter
from ..launch import CHECKPOINTS, Launch
from ..link import Link
from ..post import Post
from .endings import Endings
from .sealer import Sealer
from .shelf import Shelf

if TYPE_CHECKING:
    from ..mirror import Mirror

_RECEIPTS = "receipts"  # in a guest's `out`, where its station notes each part that the steward has


def sealer_for(
    launch: Launch,
    post: Post,
    folder: Path,
    endings: Endings,
    link: Link,
    mirror: Mirror | None,
    events: EventWriter,
) -> Sealer:
    place = post.out / CHECKPOINTS / f"{launch.attempt}-{post.node}"

    def deliver() -> None:
        if mirror:
            mirror.send_checkpoints()
        # Once the steward no longer comes for them, the keeper ends this agent.
        while post.guest and not all(
            (post.out / _RECEIPTS / part.name).exists() for part in place.glob("*.json")
        ):
            time.sleep(0.02)

    shelf = Shelf(place, post.node, folder, post.bundle / CHECKPOINTS)
    return Sealer(
        shelf,
        endings,
        link,
        launch.limits.checkpoint,
        deliver,
        lambda text: events.write("warning", text=text),
    )
