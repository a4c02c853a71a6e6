"""Runs a cell as a driver of an existing Ray cluster."""
