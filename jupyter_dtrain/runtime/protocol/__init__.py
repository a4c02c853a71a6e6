"""Defines the formats and rules that the agents, the ranks and the submitting machine share."""
