"""Brings jobs' changes into the kernel. `%load_ext` imports this package, so all but the hooks load later."""

from .hooks import Pulls

__all__ = ["Pulls"]
