"""Defines the formats that both the nodes and the submitting machine read."""
