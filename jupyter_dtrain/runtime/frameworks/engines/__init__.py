"""Makes a Ray or Dask cluster out of a job's nodes."""
