"""Runs in the engine's own Python, in a child process that `_runner` starts.

Only the standard library, torch, Triton and the engine may be imported here, since the serving
image has none of the tuner's dependencies.
"""
