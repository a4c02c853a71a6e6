"""Runs inside each of the user's processes: loads the bundle, runs the code and saves the results."""
