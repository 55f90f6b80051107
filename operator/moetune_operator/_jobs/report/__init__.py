"""Builds a job's status and events."""
