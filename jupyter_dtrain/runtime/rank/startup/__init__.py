"""Holds a `sitecustomize` for code that starts its own ranks, or runs a training script as a command."""
