"""Splits the calls of models by rows, so that each rank computes only its share of a batch."""
