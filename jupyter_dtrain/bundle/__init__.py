"""Writes a captured program as a bundle: a deterministic folder that any node can run."""

from .writer import write_bundle

__all__ = ["write_bundle"]
