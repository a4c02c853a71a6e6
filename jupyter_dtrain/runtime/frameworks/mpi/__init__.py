"""Ranks under MPI, with no ssh and with their agent as their parent.

Node 0 runs `mpiexec`, whose remote shell is the agents' link. What it starts for each rank is a shim, which
hands what MPI gave it to the node's agent. The agent then starts the rank as it does any other.
"""
