"""moetune's plugin for vLLM: MoE kernels of its own, and one more key in the LoRA config files.

A server has this package as `moetune_vllm_plugin`. moetune has the same files as `moetune._plugin`,
so that it times the code that serves, and neither installation can replace the other. Imports are
therefore relative, and those of torch, Triton and vLLM are only in modules that launch kernels.
"""

import functools
import hashlib
import os
from pathlib import Path

from . import lora
from .log_lines import STANDS_ASIDE, log_once
from .table import read_tables


def register() -> None:
    """Install the plugin. vLLM calls this in each of its processes, maybe more than once."""
    try:
        lora.install()
        folder = os.environ.get("VLLM_TUNED_CONFIG_FOLDER")
        if folder and (tables := read_tables(Path(folder))):
            from . import hook

            hook.install(tables)
    except Exception as error:  # Nothing of ours may keep a server from starting.
        log_once(f"{STANDS_ASIDE}it could not be installed: {error!r}")


@functools.cache
def source_digest() -> str:
    """Return a digest of this package's source files, which changes only when they do."""
    root, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        digest.update(f"{path.relative_to(root).as_posix()}\0{text}\0".encode())
    return digest.hexdigest()
