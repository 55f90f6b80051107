"""Gives serving pods their files, through the webhook or a printed patch."""
