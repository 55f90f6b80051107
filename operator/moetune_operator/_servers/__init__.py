"""Reads what a pod or its log tells of the server that runs in it."""
