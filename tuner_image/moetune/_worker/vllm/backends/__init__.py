"""Times vLLM's other MoE backends, for `moetune compare`."""
