"""Collects the ranks' stacks from their `rank/stack_server.py`, and formats them. Runs in the agent."""
