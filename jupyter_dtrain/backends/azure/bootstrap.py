"""Adds InfiniBand to the bootstrap. It runs on Azure's nodes: standard library only, Python 3.9."""

from __future__ import annotations

import os

from ..batch.bootstrap import Bootstrap

_INFINIBAND = "/dev/infiniband"
_INSTALL_VERBS = (
    "(apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers) >/dev/null"
    " || echo 'The image lacks libibverbs1 and ibverbs-providers, so NCCL will use TCP, and not InfiniBand.'"
)


class AzureBootstrap(Bootstrap):
    def setup_commands(self) -> list[str]:
        """Returns the command that installs what NCCL needs for InfiniBand, if this node lacks it."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1 or not os.path.isdir(_INFINIBAND):
            return []
        import ctypes.util

        return [] if ctypes.util.find_library("ibverbs") else [_INSTALL_VERBS]
