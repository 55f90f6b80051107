"""Puts a result's files where other tools look for them."""
