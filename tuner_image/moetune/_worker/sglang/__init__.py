"""The worker for SGLang. `start` is its entry point."""
