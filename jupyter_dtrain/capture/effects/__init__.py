"""Predicts what a job may change, so that only the later cells that depend on those changes wait."""
