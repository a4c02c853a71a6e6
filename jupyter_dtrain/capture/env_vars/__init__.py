"""Chooses the environment variables that travel with a job."""
