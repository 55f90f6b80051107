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
from vllm.platforms import current_platform

hopper.pretend()
# What layers take from CUDA as they are built, and that has no bearing on the experts.
torch.ops._C = torch.cuda.Stream = torch.cuda.Event = MagicMock()
torch.cuda.current_device = lambda: "meta"
sys.modules["vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"] = MagicMock()
os.environ["VLLM_MLA_DISABLE"] = "1"
TRITON_ATTENTION = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
type(current_platform).get_attn_backend_cls = classmethod(lambda *_, **__: TRITON_ATTENTION)

from moetune._worker.vllm.ask import Asker  # noqa: E402

answers = {}
for name, (config, flags) in json.loads(Path(sys.argv[1]).read_text()).items():
    try:
        answers[name] = list(map(asdict, Asker().layers({"config.json": config}, flags)))
    except Exception:
        answers[name] = traceback.format_exc()
print(json.dumps(answers))
