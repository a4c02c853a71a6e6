"""Runs one detached process for each job, which launches it, retries it and records its state."""
