"""Parses a magic's line or a command line into a verb and its flags."""
