"""Reports the metrics of training libraries, so that a job has their curves with no change to its code.

Each module listens where its library hands values to callbacks or loggers. It adds no callback to the
library's lists, since those are the user's: they are saved, come back to the kernel, and choose folders.
"""
