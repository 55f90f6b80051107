"""Lays out vLLM's plugin as an installed package. Imports only the standard library."""

import shutil
from pathlib import Path

from moetune._base.version import VERSION

PACKAGE = "moetune_vllm_plugin"
# The name has no real version, so that it is the same for the operator and for every image.
METADATA = f"{PACKAGE}-0.dist-info"
_SOURCE = Path(__file__).parents[1] / "_plugin"


def write_plugin(folder: Path) -> None:
    """Write it so that a Python with the folder on its path finds the entry point."""
    shutil.copytree(_SOURCE, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / METADATA).mkdir()
    for name, text in (
        ("METADATA", f"Metadata-Version: 2.1\nName: moetune-vllm-plugin\nVersion: {VERSION}\n"),
        ("entry_points.txt", f"[vllm.general_plugins]\nmoetune = {PACKAGE}:register\n"),
    ):
        (folder / METADATA / name).write_text(text)
