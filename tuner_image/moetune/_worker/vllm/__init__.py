"""The worker for vLLM. `start` is its entry point."""
