"""Wraps the operating system: files, processes and their masked output, sockets and GPUs."""
