"""Live objects as one graph that another process, on another Python, can rebuild.

It is pickle, with three changes: notebook code travels as source, array memory travels beside the stream with
its overlaps intact, and what can't travel is named. The same code sends values to a job and results back.
"""
