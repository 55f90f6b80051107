"""Reconciles a MoeTuningJob, from its spec to published files. It asks `_tasks` for pods."""
