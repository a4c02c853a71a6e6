"""Renders cards in text, for terminals and pipes."""
