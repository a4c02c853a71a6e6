"""Gives every rank each whole batch of a DataLoader, while the ranks share the work of loading it."""
