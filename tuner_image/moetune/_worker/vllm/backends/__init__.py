"""Times vLLM's other MoE backends: the server's own in every tuning, and all on request."""
