"""Chooses the files, local modules and packages that travel with a job."""
