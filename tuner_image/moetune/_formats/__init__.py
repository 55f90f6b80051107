"""Describes each engine and its config files, without importing the engine."""
