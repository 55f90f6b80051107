"""Takes a MoeTuningJob from its spec to published files. What needs a pod, it wishes of a task."""
