"""Runs a job's agents on the nodes of a Ray cluster."""
