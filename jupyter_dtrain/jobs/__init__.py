"""The job store, the follower that keeps it up to date, and `Job`."""
