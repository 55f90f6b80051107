"""moetune's plugin for vLLM: MoE kernels of its own, and one more key in the LoRA config files.

A server has this package as `moetune_vllm_plugin`. moetune has the same files as `moetune._plugin`,
so that it times the code that serves, and neither installation can replace the other. Imports are
therefore relative, and those of torch, Triton and vLLM are only in modules that launch kernels.
"""

import hashlib
from pathlib import Path


def source_digest() -> str:
    """Return a digest of this package's source files, which changes only when they do."""
    root, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        digest.update(f"{path.relative_to(root).as_posix()}\0{text}\0".encode())
    return digest.hexdigest()
