"""Restarts workloads so that they get their files, a few at a time, and takes a bad change back."""
