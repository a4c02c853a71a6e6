"""What the clouds share: a platform starts one process on each node, and mounts the staging store there."""
