"""Reads source code without running it: the names, paths and variables that it uses."""
