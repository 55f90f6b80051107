"""The typed models that are stored or sent: options, results and a pod's task."""
