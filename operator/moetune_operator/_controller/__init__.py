"""Watches the cluster, and queues the jobs and tasks that need a reconcile."""
