"""Decides what to tune and where, and finds each device's run."""
