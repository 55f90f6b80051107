"""The tuner as the operator's Jobs run it."""
