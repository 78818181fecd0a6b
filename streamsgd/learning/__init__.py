"""Losses, optimizers, scaling and merging: NumPy and Numba, with no I/O."""
