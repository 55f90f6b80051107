"""Runs the first rank of a tiny model through vLLM's own layers, on a CPU, in several layouts.

Attention is left out, as in vLLM's profiling run. The engine around the model needs a GPU.
"""

import json
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import cpu_ops
import hopper
import torch

hopper.pretend()
cpu_ops.install()
cpu_ops.install_for_models()
import interpreted  # noqa: E402, F401
from vllm.config import CUDAGraphMode, set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts  # noqa: E402
from vllm.model_executor.layers.fused_moe.oracle import fp8  # noqa: E402
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.v1.worker.gpu import dp_utils  # noqa: E402
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402

from moetune._worker.vllm.ask import write_configs  # noqa: E402
from moetune._worker.vllm.server import one_rank  # noqa: E402
from moetune._worker.vllm.server.extension import Extension  # noqa: E402

registry._run_in_subprocess = lambda function: function()
init_workspace_manager(torch.device("cpu", 0))
REFINE = fp8.refine_fp8_moe_block_shape
IDS = torch.tensor([3, 100, 200, 250])  # Two are in another rank's part of the vocabulary.


class Worker(Extension):
    def __init__(self, config):
        self.config = config
        config.device_config.device = torch.device("cpu")
        self.model = DummyModelLoader(config.load_config).load_model(config, config.model_config)
        self.moetune_keep_logits()

    def get_model(self):
        return self.model

    def logits(self):
        with set_forward_context(None, self.config, num_tokens=len(IDS)):
            self.model.compute_logits(self.model(IDS, torch.arange(len(IDS))))
        return self.moetune_read_logits()


def batches_of_ranks(ranks):
    """Return each data-parallel rank's tokens, as the model runner learns them before a step."""
    batch = dp_utils.BatchExecutionDescriptor(CUDAGraphMode.NONE, len(IDS), 1)
    _, agreed = dp_utils.sync_cudagraph_and_dp_padding(None, batch, len(IDS), 1, None, ranks, 0)
    return agreed.num_tokens_across_dp.tolist()


def run(model, arguments, fault=None):
    """`fault` is "padded", as other backends are, or "wrong", or a folder for the plugin."""
    if fault and Path(fault).is_dir():
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = fault
        import_module("moetune_vllm_plugin").register()
        import_module("moetune_vllm_plugin.decode")._has_pdl = lambda: False
    routed, widths, apply = [], [], TritonExperts.apply
    fp8.refine_fp8_moe_block_shape = (lambda *args: None) if fault == "padded" else REFINE

    def noting(self, *args, **options):
        routed.append(options["topk_ids"].tolist())
        widths.append(options["w2"].shape[-1])
        options["topk_ids"] = options["topk_ids"].roll(int(fault == "wrong"), 0)
        return apply(self, *args, **options)

    ranks = arguments.get("tensor_parallel_size", 1) * arguments.get("data_parallel_size", 1)
    ours = {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True}
    ours |= {"moe_backend": "triton", "compilation_config": {"custom_ops": ["none"]}}
    with tempfile.TemporaryDirectory() as folder, one_rank.as_only_rank(ranks):
        write_configs({"config.json": model}, Path(folder))
        whole = one_rank.arguments_for_one_rank(ours | arguments)
        config = EngineArgs(model=folder, **whole).create_engine_config()
        with set_current_vllm_config(config), patch.object(TritonExperts, "apply", noting):
            init_worker_distributed_environment(config, 0, "env://", 0, "fake")
            worker = Worker(config)
            logits = worker.logits()
            worker.moetune_silence_experts()
            silent = worker.logits()
            batches = "data_parallel_size" in arguments and batches_of_ranks(2)
    first = {"routed": routed[0], "width": widths[0]} if routed else {}
    return {"logits": logits, "silent": silent, "batches": batches} | first


cases = json.loads(Path(sys.argv[1]).read_text())
with torch.inference_mode():
    print(json.dumps({name: run(*case) for name, case in cases.items()}))
