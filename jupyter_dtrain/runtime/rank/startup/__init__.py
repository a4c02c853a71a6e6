"""This folder is on the PYTHONPATH of code that starts its own ranks."""
