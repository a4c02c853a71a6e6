"""Finds, watches and controls recorded jobs and sweeps, from any process."""
