"""Holds all that runs on the nodes. It ships in every bundle: standard library only, Python 3.9 and up."""
