"""Defines the storage errors, which read the same for every driver."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from ..errors import DTrainError


class StorageError(DTrainError):
    def __init__(self, message: str, *, permanent: bool = True) -> None:
        super().__init__(message)
        self.permanent = permanent  # trying again can't help


class NoBucket(StorageError):
    """Raised when the bucket, container or share does not exist."""


class ErrorKind(enum.Enum):
    """Classifies a driver's error. Each value is the message, which `Store.advice` fills in."""

    NO_CREDENTIALS = "There are no credentials for {uri}. {sign_in}"
    EXPIRED = "The credentials for {uri} have expired. {sign_in}"
    DENIED = "Access to {uri} was denied. {grant}"
    NO_BUCKET = "There is no bucket {bucket}. Check the name, or create it: {create}"
    CHANGED = "{uri} changed while it was being copied. Try again."
    REJECTED = "The store rejected a request for {uri}. Check the name, and the bucket's settings."
    UNREACHABLE = "The store of {uri} can't be reached. Check the network and {endpoint}, and try again."

    @property
    def permanent(self) -> bool:
        return self not in (ErrorKind.EXPIRED, ErrorKind.CHANGED, ErrorKind.UNREACHABLE)


class Classified(Exception):
    """Raised inside a store for a failure whose kind can't be told from the driver's error alone."""

    def __init__(self, kind: ErrorKind, detail: str = "") -> None:
        super().__init__(detail)
        self.kind = kind


@contextlib.contextmanager
def not_found_means(kind: ErrorKind, detail: str = "") -> Iterator[None]:
    """Reports a 404 in the block as `kind`, for a request where a 404 can't just mean an unused name."""
    try:
        yield
    except FileNotFoundError as error:
        if error.filename:  # a file on this machine
            raise
        raise Classified(kind, detail) from error
