"""Gives all ranks the same answers from what differs between processes: entropy, clocks, disks, signals."""
