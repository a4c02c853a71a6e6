"""Makes seeds, clocks, the order of directories and the handling of SIGTERM the same on all ranks."""
