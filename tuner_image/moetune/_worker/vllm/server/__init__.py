"""Times the whole vLLM engine, for `moetune verify`."""
