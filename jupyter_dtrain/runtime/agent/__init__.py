"""Runs one process on each node, which starts the ranks and supervises them.

It masks and logs what they print: see `system/log_masking.py`.
"""
