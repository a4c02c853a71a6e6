"""Implements the verbs of the magics and of the `dtrain` command."""
