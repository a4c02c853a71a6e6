"""Runs one-process PyTorch code on many ranks: all run the same loop, and share the rows of each batch.

`docs/internals/distribute.md` explains the method. Importing `state` or `main` must not import torch.
"""
