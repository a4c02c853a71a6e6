"""Holds a `sitecustomize` that is put on the PYTHONPATH of code that starts its own ranks."""
