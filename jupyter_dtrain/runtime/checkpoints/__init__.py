"""The last complete contents of `checkpoint_dir()`: sealed on the nodes, and put together by the follower."""

from .packing import unpack
from .restoring import Restored, restore

__all__ = ["Restored", "restore", "unpack"]
