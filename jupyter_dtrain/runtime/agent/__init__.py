"""Runs one process on each node, which starts the ranks and supervises them."""
