"""Drives vLLM's real engine and scheduler through a verification's steps. No model runs.

Takes a JSON file of cases: a model's folder, the engine's arguments, and the KV cache's tokens.
"""

import json
import os
import sys
from concurrent.futures import Future
from pathlib import Path
from unittest.mock import MagicMock

import hopper
import torch

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
hopper.pretend()
torch.ops._C = MagicMock()
from vllm.model_executor.models import registry  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1 import kv_cache_interface as kv  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager  # noqa: E402
from vllm.v1.engine.core import EngineCore  # noqa: E402
from vllm.v1.executor.abstract import Executor  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402

from moetune._worker.vllm.server.server import Server  # noqa: E402

BLOCK = 16
registry._run_in_subprocess = lambda function: function()
type(current_platform).device_count = classmethod(lambda cls: 1)


def done(value):
    future = Future()
    future.set_result(value)
    return future


class NoModel(Executor):
    """Its clock gives, for each step, the tokens in it and the longest context."""

    supports_async_scheduling = classmethod(lambda cls: True)

    def _init_executor(self):
        self.steps, self.lengths, self.prompts = [], {}, {}

    def check_health(self):
        pass

    def collective_rpc(self, method, *args, **options):
        answers = {"get_supported_tasks": ("generate",), "moetune_stop_clock": self.steps}
        if method == "moetune_start_clock":
            self.steps = []
        return [answers.get(method)]

    def execute_model(self, scheduled, non_block=False):
        self.prompts |= {r.req_id: len(r.prompt_token_ids) for r in scheduled.scheduled_new_reqs}
        tokens = scheduled.num_scheduled_tokens
        self.lengths |= {name: self.lengths.get(name, 0) + n for name, n in tokens.items()}
        self.steps.append(scheduled.total_num_scheduled_tokens)
        contexts.append([self.lengths[name] for name in tokens])
        sampled = [[7] * (self.lengths[name] >= self.prompts[name]) for name in tokens]
        self.output = ModelRunnerOutput(req_ids=list(tokens), sampled_token_ids=sampled)
        return done(None if tokens else self.output)

    def sample_tokens(self, grammar, non_block=False):
        return done(self.output) if non_block else self.output


def run(model, arguments, cached_tokens):
    def with_cache(core, config):
        config.cache_config.block_size, blocks = BLOCK, cached_tokens // BLOCK
        config.cache_config.num_gpu_blocks = blocks
        spec = kv.AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.half)
        manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        groups = [kv.KVCacheGroup({"layer": spec}, manager, BLOCK)]
        return kv.KVCacheConfig(
            blocks, [], groups, hash_block_size=BLOCK, cache_hit_alignment_tokens=BLOCK
        )

    EngineCore._initialize_kv_caches, server = with_cache, Server()
    server.start(model, arguments | {"distributed_executor_backend": NoModel})
    found = {}
    for batch in (1, 128, 64):
        contexts.clear()
        times = server.decode(batch, 2048)
        last = next((each for each in reversed(contexts) if len(each) == batch), None)
        found[batch] = times and {"tokens": times["GPU"], "contexts": [min(last), max(last)]}
    config = server._engine.vllm_config
    return found | {
        "prefill": server.prefill(4096)["GPU"],
        "graphs": config.compilation_config.cudagraph_capture_sizes or [],
        "cache": config.cache_config.cache_dtype,
        "offloaded": [
            config.offload_config.uva.cpu_offload_gb,
            *config.offload_config.uva.cpu_offload_params,
        ],
    }


contexts = []
cases = json.loads(Path(sys.argv[1]).read_text())
print(json.dumps({name: run(*case) for name, case in cases.items()}))
