"""Keeps runs in a folder or an S3 bucket. What is stored is never changed or deleted."""
