"""Reads and writes object stores. A store's driver is imported on first use, and never in the kernel."""

from .downloads import download
from .errors import NoBucket, StorageError
from .location import Location
from .parallel import Progress, Transferred
from .schemes import is_installed, is_uri, problem_with, scheme_of
from .uploads import upload

__all__ = [
    "Location",
    "NoBucket",
    "Progress",
    "StorageError",
    "Transferred",
    "download",
    "is_installed",
    "is_uri",
    "problem_with",
    "scheme_of",
    "upload",
]
