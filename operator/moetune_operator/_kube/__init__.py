"""Calls the API server, and reads its nodes and workloads."""
