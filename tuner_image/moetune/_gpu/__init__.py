"""Timing on a GPU, for any engine. Runs only in the engine's process."""
