"""Runs a job on a Ray or Dask cluster, whose machines share no disk.

The backend starts a controller on the cluster's head. Through the engine, the controller calls `node_ops` on
each machine, to deliver the bundle, start the agents, and relay their output into the job's folder on the
head. That folder is the job's store, which the follower reads.
"""
