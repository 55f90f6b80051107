"""Asks the real vLLM for servers' MoE layers, on a CPU. Takes a JSON file of questions."""

import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from unittest.mock import MagicMock

import hopper
import torch
from vllm.config import parallel
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import flashinfer

hopper.pretend()
# What layers take from CUDA as they are built, and that has no bearing on the experts.
torch.ops._C = torch.cuda.Stream = torch.cuda.Event = MagicMock()
torch.cuda.current_device = lambda: "meta"
sys.modules["vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"] = MagicMock()
os.environ["VLLM_MLA_DISABLE"] = "1"
TRITON_ATTENTION = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
type(current_platform).get_attn_backend_cls = classmethod(lambda *_, **__: TRITON_ATTENTION)
type(current_platform).support_static_graph_mode = classmethod(lambda cls: True)

from moetune._worker.vllm.ask import Asker  # noqa: E402


def on_blackwell():
    """As an HGX B200 with FlashInfer's all-to-all kernels."""
    capability = classmethod(lambda cls, device_id=0: DeviceCapability(10, 0))
    type(current_platform).get_device_capability = capability
    parallel._is_hgx_b200_or_b300 = flashinfer.has_flashinfer_nvlink_one_sided = lambda: True


def ask(config, flags, more=()):
    """`more` has further files, and may ask for the settings or for another GPU."""
    more = dict(more)
    files = {"config.json": config} | more.get("files", {})
    if more.get("blackwell"):
        on_blackwell()
    if more.get("settings"):
        return asdict(Asker().settings(files, flags))
    return list(map(asdict, Asker().layers(files, flags)))


answers = {}
for name, question in json.loads(Path(sys.argv[1]).read_text()).items():
    try:
        answers[name] = ask(*question)
    except Exception:
        answers[name] = traceback.format_exc()
print(json.dumps(answers))
