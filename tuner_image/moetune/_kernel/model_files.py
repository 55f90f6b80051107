"""Writes a model's configs into a folder for the engine. Imports only the standard library."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_configs(files: Mapping[str, Any], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(_without_code(content)))


def _without_code(config: Any) -> Any:
    """Return a config without its references to the model's own code, which is never run."""
    if not isinstance(config, dict):
        return config
    return {key: _without_code(value) for key, value in config.items() if key != "auto_map"}
