"""SGLang. `files` and `workers` need no SGLang; the others run only in the engine's process."""
