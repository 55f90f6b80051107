"""Finds the best configs with a `Benchmarker`. It knows neither GPU nor engine."""
