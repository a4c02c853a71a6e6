"""Connects the ranks for each framework: torch, TensorFlow, JAX, MPI, Ray and Dask."""
