"""Reads and writes the job store, the only state that kernels, shells, followers and the server share."""
