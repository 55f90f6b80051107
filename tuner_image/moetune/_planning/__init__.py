"""Turns a model's config.json into the shapes that each GPU runs."""
