"""Holds what the submit found out about the code's use of ranks."""

# Only a training library deals with ranks. False in a Python that a rank starts, whose code was not read.
ignores_ranks = False
