"""Moves a node's events, files and checkpoints to where the follower can read them."""
