"""What can go wrong with an image."""

from __future__ import annotations

from ..errors import DTrainError


class ImageError(DTrainError):
    """It is `permanent` if trying again can't help, as after a denial. An outage is not."""

    def __init__(self, message: str, *, permanent: bool = True) -> None:
        super().__init__(message)
        self.permanent = permanent
