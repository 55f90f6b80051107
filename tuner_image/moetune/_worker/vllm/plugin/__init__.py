"""moetune's plugin for vLLM: the decode kernel, and one more key in the LoRA config files.

It is also shipped by itself, so it imports nothing of moetune.
"""

import logging
from importlib import metadata

from . import lora
from .decode_files import read_choices

KNOWN_VERSIONS = ("0.26", "0.35", "0.36")
DECODE_VERSIONS = ("0.35", "0.36")


def knows(version: str, among: tuple[str, ...] = KNOWN_VERSIONS) -> bool:
    return ".".join(version.split(".")[:2]) in among


def register() -> None:
    """Install the plugin. vLLM calls this in each of its processes, maybe more than once."""
    version = metadata.version("vllm")
    if not knows(version):
        log = logging.getLogger("vllm.moetune")
        log.warning("moetune's plugin does not know vLLM %s, and does nothing.", version)
        return
    lora.install()
    if knows(version, DECODE_VERSIONS) and (choices := read_choices()):
        from . import decode

        decode.install(choices)
