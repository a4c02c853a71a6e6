"""Runs a cell as a client of an existing Dask cluster."""
