"""A captured program as a folder that any node can run: deterministic, with its large values stored by content."""

from .writer import FORMAT, write_bundle

__all__ = ["FORMAT", "write_bundle"]
