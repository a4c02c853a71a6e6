"""Folds a job's events into its snapshot: state, metrics, log tail, usage and stacks."""
