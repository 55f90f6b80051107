"""Compiles the search's opening configs for another GPU, as a compile worker would."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from vllm.model_executor.layers.fused_moe import fused_moe

from moetune._kernel.config import Config
from moetune._worker.gpu.triton_cache import TritonCompiler, noting_kernels


def launch(config):
    tokens, top_k = 64, 8
    sizes = (tokens, 2048), (4, 1536, 2048), (tokens, top_k, 1536)
    x, w, out = (torch.empty(size, dtype=torch.bfloat16) for size in sizes)
    ids = torch.zeros(1024, dtype=torch.int32)
    fused_moe.invoke_fused_moe_triton_kernel(
        *(x, w, out, None, None, None, ids, ids, ids, False, top_k, config.settings()),
        *(triton.language.bfloat16, False, False, False, False, False),
    )


def compiled(target, config):
    """Return the kind of binary that Triton built, its options and its shared memory."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*target),
    )
    triton.runtime.driver.set_active(driver)
    fused_moe.fused_moe_kernel.device_caches.clear()
    with noting_kernels([fused_moe.fused_moe_kernel]) as noted:
        launch(config)
    builds = []
    triton.knobs.compilation.listener = lambda *, metadata, metadata_group, **_: builds.append(
        {key: metadata.get(key) for key in ("arch", "shared", *dict(config.extra))}
        | {"binary": any(name.endswith((".cubin", ".hsaco")) for name in metadata_group)}
    )
    TritonCompiler(noted[0].module).compile(noted[0])
    return builds[0]


cases = json.loads(sys.argv[1])
print(json.dumps([[compiled(t, Config.from_settings(c)) for c in configs] for t, configs in cases]))
