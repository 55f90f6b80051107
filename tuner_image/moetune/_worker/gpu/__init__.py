"""Checks and times kernels on a GPU, for any engine."""
