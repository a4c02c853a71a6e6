"""Runs a job's agents on the workers of a Dask cluster."""
