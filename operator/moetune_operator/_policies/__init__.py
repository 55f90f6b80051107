"""Finds the servers that a MoeTuningPolicy selects, and keeps one job for each."""
