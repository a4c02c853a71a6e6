"""Fits training libraries, such as `Trainer` and Lightning, to a job: its ranks, curves and checkpoints."""
