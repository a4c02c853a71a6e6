"""Keeps the checkpoints of `Trainer` and Lightning, and has a retry or `--resume` go on from them."""
