"""One package for each serving engine. Nothing else knows an engine's names or code."""
