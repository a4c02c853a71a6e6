"""Forms a Ray or Dask cluster out of a job's nodes.

The agent uses `engine` to start the `*_process` modules, and the job's one rank uses a `*_driver` module.
"""
