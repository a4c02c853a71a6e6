"""Renders cards in HTML, for notebooks."""
