"""Prints jobs, logs and plans."""
