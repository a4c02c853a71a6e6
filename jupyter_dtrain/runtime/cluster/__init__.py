"""Runs a job as a guest on an engine's cluster, whose machines share no disk.

A steward, started by the backend, has the engine call `station`'s functions on each machine. So it sends
the bundle out, starts the agents, and gathers what they write into a depot, which the follower reads.
"""
