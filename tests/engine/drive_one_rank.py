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
import interpreted  # noqa: E402, F401  (makes the interpreter faster)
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

from moetune._kernel.model_files import write_configs  # noqa: E402
from moetune._worker.vllm.server import layer_outputs, one_rank  # noqa: E402
from moetune._worker.vllm.server.extension import Extension  # noqa: E402

registry._run_in_subprocess = lambda function: function()
init_workspace_manager(torch.device("cpu", 0))
REFINE = fp8.refine_fp8_moe_block_shape
layer_outputs._BATCHES = 2  # The interpreter is slow.
IDS = torch.tensor([3, 100, 200, 250])  # Two are in another rank's part of the vocabulary.


class Worker(Extension):
    rank = 0

    def __init__(self, config):
        self.vllm_config = config
        config.device_config.device = torch.device("cpu")
        self.model = DummyModelLoader(config.load_config).load_model(config, config.model_config)

    def step(self):
        with set_forward_context(None, self.vllm_config, num_tokens=len(IDS)):
            self.model(IDS, torch.arange(len(IDS)))


def spoil(model, fault):
    """Make one fault in the last layer's weights, as a backend's conversion might."""
    layer = model.model.layers[-1].mlp.experts.routed_experts
    up, down = layer.w13_weight.data, layer.w2_weight.data
    if fault == "one expert":
        down[5] = down[6]
    elif fault == "swapped":
        up.copy_(torch.cat(up.chunk(2, 1)[::-1], 1))
    elif fault in ("w13", "w2"):
        getattr(model.model.layers[0].mlp.experts.routed_experts, f"{fault}_weight_scale_inv")[
            5, 0, 0
        ] *= 2


def batches_of_ranks(ranks):
    """Return each data-parallel rank's tokens, as the model runner learns them before a step."""
    batch = dp_utils.BatchExecutionDescriptor(CUDAGraphMode.NONE, len(IDS), 1)
    _, agreed = dp_utils.sync_cudagraph_and_dp_padding(None, batch, len(IDS), 1, None, ranks, 0)
    return agreed.num_tokens_across_dp.tolist()


def run(model, arguments, change=None, like=None):
    """Compare the outputs with those of the case `like`.

    `change` is "padded", as other backends are, or a fault, or a folder for the plugin.
    """
    if change and Path(change).is_dir():
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = change
        import_module("moetune_vllm_plugin").register()
        import_module("moetune_vllm_plugin.self_check")._TOKENS = 4
    routed, widths, apply = [], [], TritonExperts.apply
    fp8.refine_fp8_moe_block_shape = (lambda *args: None) if change == "padded" else REFINE

    def noting(self, *args, **options):
        routed.append(options["topk_ids"].tolist())
        widths.append(options["w2"].shape[-1])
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
            spoil(worker.model, change)
            worker.step()
            first = {"routed": routed[0], "width": widths[0]} if routed else {}
            routed.clear()
            if like:
                error = worker.moetune_compare_outputs(like, [len(IDS)])
            else:
                worker.moetune_save_outputs(name, [len(IDS)])
                error = layer_outputs.error(torch.load(name), torch.load(name))
            batches = "data_parallel_size" in arguments and batches_of_ranks(2)
    return {"error": error, "batches": batches, "backend ran": bool(routed)} | first


answers = {}
os.chdir(Path(sys.argv[1]).parent)
with torch.inference_mode():
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        answers[name] = run(*case)
print(json.dumps(answers))
