"""vLLM. `files` needs no vLLM; the other modules run only in the engine's process."""
