"""Finds what a job did to the objects that it was given, and does the same to the kernel's objects.

Both sides know each object that travelled by one token. Rank 0 takes a `Baseline` of them before the code
runs, and afterwards saves how each differs from it (`recorder`, `writer`). The kernel takes its own baseline
at the submit, and applies the differences to it (`reader`, `apply`, `in_place`). So every object keeps its
identity, and only what changed travels.
"""
