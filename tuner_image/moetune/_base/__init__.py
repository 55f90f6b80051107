"""Errors, files, schemas and names that every other package uses."""
