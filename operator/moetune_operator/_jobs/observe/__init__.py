"""Reads what a reconcile starts from: a job's pods, their traffic and its run records."""
