"""Explains failures and stacks in the notebook's terms."""
