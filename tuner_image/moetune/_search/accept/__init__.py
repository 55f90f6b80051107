"""Decides at which token counts a config may replace the engine's own choice."""
