"""Wraps the operating system: files, processes, sockets and GPUs."""
