"""Implements the magics, the `dtrain` command and the panel. Each parses input, calls down, and renders."""
