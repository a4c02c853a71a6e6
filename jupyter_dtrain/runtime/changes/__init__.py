"""What a job did to the objects that it was given, and doing the same to the kernel's.

Both sides know each object that travelled by one token. Rank 0 takes a `Baseline` of them before the code
runs, and afterwards saves how each differs from it. The kernel takes its own at the submit, and applies the
differences to it. So every object keeps its identity, and only what changed travels.
"""
