"""A captured program as a folder that any node can run: deterministic, with large values stored once."""

from .writer import FORMAT, write_bundle

__all__ = ["FORMAT", "write_bundle"]
