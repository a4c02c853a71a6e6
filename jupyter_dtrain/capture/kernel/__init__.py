"""Reads the kernel's state outside its variables: library settings, patches and random generators."""
