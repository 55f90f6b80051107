"""Chooses each run's set-up, and builds what the webhook gives to pods."""
