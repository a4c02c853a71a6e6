"""A sweep: ordinary jobs that share one capture, and start in order, a few at a time."""
