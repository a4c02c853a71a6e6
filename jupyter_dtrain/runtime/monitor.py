"""What an agent sees of its node while the job runs: the load, and on request the ranks' stacks."""

from __future__ import annotations

from .events import EventWriter
from .launch import Launch
from .masking import Masker
from .post import Post
from .processes import Processes
from .ranks import Ranks
from .workspace import Workspace


class Monitor:
    def __init__(
        self,
        launch: Launch,
        post: Post,
        workspace: Workspace,
        ranks: Ranks,
        processes: Processes,
        events: EventWriter,
        masker: Masker,
    ) -> None: ...

    def start(self) -> None: ...

    def take_last_stacks(self) -> None:
        """The job has run out of time, and its ranks are about to be stopped."""

    def close(self) -> None: ...
