"""Runs one process on each node, which starts the ranks and supervises them.

The agent masks and logs what the ranks print: see `system/log_masking.py`.
"""
