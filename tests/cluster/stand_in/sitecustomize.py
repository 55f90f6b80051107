"""Puts stand-ins in place of the modules that would start vLLM, in each Python on this path."""

import sys
from importlib import import_module
from types import ModuleType

for name, factories in {
    "vllm.start": ("start_timer", "start_asker", "start_server"),
    "gpu.triton_cache": ("TritonCompiler",),
}.items():
    module = sys.modules[f"moetune._worker.{name}"] = ModuleType(name)
    for each in factories:
        setattr(module, each, lambda *_, each=each: import_module("workers").BY_FACTORY[each]())
