"""Serialises live objects as one graph that another process, on another Python, can rebuild.

It is pickle, with three changes: notebook code travels as source, array memory travels beside the stream with
its overlaps intact, and a value that can't travel is reported by name. The same code sends values to a job
(in the kernel) and results back (on rank 0).
"""
