"""Brings jobs' changes into the kernel. `%load_ext` imports this, so everything but `hooks` loads lazily."""

from .hooks import Pulls

__all__ = ["Pulls"]
