"""Defines the error that all image operations raise."""

from __future__ import annotations

from ..errors import DTrainError


class ImageError(DTrainError):
    """Raised when an image can't be read, built or pushed. If `permanent`, trying again can't help."""

    def __init__(self, message: str, *, permanent: bool = True) -> None:
        super().__init__(message)
        self.permanent = permanent
