"""Finds the best configs on a `Bench`. Knows neither GPU nor engine."""
