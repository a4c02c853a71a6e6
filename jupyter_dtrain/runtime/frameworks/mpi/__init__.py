"""Runs ranks under MPI without ssh, and with their agent as their parent.

Node 0 runs `mpiexec`, whose remote shell goes through the agents' connections. For each rank, `mpiexec`
starts a shim, which passes what MPI gave it to the node's agent. The agent then starts the rank as usual.
"""
