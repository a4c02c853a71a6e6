"""Finds and keeps the last whole save in `checkpoint_dir()`. Agents commit it; the follower restores it."""
