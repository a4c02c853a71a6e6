"""Provides the base for backends whose platform starts one command on N machines that all mount staging.

A backend subclasses `backend.BatchBackend` to plan a request, and `client.BatchClient` to call its platform.
`attempt` and `create_once` run in the follower. `bootstrap` and `encryption` also run on the nodes.
"""
