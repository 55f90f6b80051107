"""Runs the pods that plan and tune. A task is one piece of work, however many jobs request it."""
