"""Writes a captured program as a bundle: a deterministic folder that any node can run."""

from .writer import FORMAT, write_bundle

__all__ = ["FORMAT", "write_bundle"]
