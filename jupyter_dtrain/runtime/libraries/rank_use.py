"""Holds what the submit found out about the code's use of ranks."""

# True if the user's code leaves ranks to a training library. It is False in a Python that a rank starts,
# since the submit has not read that code.
ignores_ranks = False
