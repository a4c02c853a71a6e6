"""Prepares a node before its ranks start: working folder, data and packages."""
