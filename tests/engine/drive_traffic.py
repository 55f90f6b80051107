"""Puts vLLM's real schedulers, output processors and Prometheus logger under known loads.

Takes a model's folder and a JSON file of loads. Gives each load's /metrics page, and the tokens
that all ranks had in each step. No model runs: tokens are drawn, and a step's time is made up.
"""

import json
import random
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path
from unittest.mock import MagicMock, patch

import hopper
import numpy as np
import torch
from prometheus_client import generate_latest

hopper.pretend()
torch.ops._C = MagicMock()
from vllm import EngineArgs, SamplingParams  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.v1 import kv_cache_interface as kv  # noqa: E402
from vllm.v1.core.sched.scheduler import Scheduler  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager  # noqa: E402
from vllm.v1.engine import EngineCoreRequest  # noqa: E402
from vllm.v1.engine.output_processor import OutputProcessor  # noqa: E402
from vllm.v1.metrics.loggers import PrometheusStatLogger  # noqa: E402
from vllm.v1.metrics.stats import IterationStats  # noqa: E402
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request  # noqa: E402
from vllm.v1.structured_output import StructuredOutputManager  # noqa: E402

BLOCK, BLOCKS = 256, 20_000
registry._run_in_subprocess = lambda function: function()


def scheduler_of(config):
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = BLOCK, BLOCKS
    spec = kv.AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.half)
    manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    sizes = {"hash_block_size": BLOCK, "cache_hit_alignment_tokens": BLOCK}
    cache = kv.KVCacheConfig(BLOCKS, [], [kv.KVCacheGroup({"a": spec}, manager, BLOCK)], **sizes)
    return Scheduler(config, cache, StructuredOutputManager(config), BLOCK, collect_stats=True)


class Load:
    """Each of `users` sends a request when its last one has ended. The ranks step together."""

    def __init__(self, ranks=1, api_servers=None, limit=8192, drafts=0, seed=0):
        ngram = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 2}
        config = EngineArgs(
            sys.argv[1],
            served_model_name="acme/moe",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            async_scheduling=False,
            max_num_batched_tokens=limit,
            max_num_seqs=512,
            speculative_config=ngram if drafts else None,
        ).create_engine_config()
        self.engines = [scheduler_of(config) for _ in range(ranks)]
        self.servers = [
            OutputProcessor(None, collect_stats=True) for _ in range(api_servers or ranks)
        ]
        self.logger = PrometheusStatLogger(config, list(range(ranks)))
        self.drafts, self.draw, self.names, self.now = drafts, random.Random(seed), count(), 1.0

    def run(self, phases, prompt, output, accepted=0.6):
        """`phases` are pairs of users and steps. A length is drawn between its two bounds."""
        steps = Counter()
        with patch.multiple(time, time=lambda: self.now, monotonic=lambda: self.now):
            for users in (users for users, length in phases for _ in range(length)):
                for _ in range(users - sum(e.get_num_unfinished_requests() for e in self.engines)):
                    self.send(self.length(*prompt), self.length(*output))
                every = [engine.schedule() for engine in self.engines]
                # A rank without work runs one token, so that the others can go on.
                tokens = sum(max(each.total_num_scheduled_tokens, 1) for each in every)
                steps[tokens] += 1
                self.now += 0.01 + tokens * 2e-5
                for rank, scheduled in enumerate(every):
                    self.finish(rank, scheduled, accepted)
        return {"page": generate_latest().decode(), "steps": steps}

    def length(self, least, most):
        return round(least * (most / least) ** self.draw.random())

    def send(self, prompt, output):
        name, client = str(next(self.names)), self.draw.randrange(len(self.servers))
        params = SamplingParams(max_tokens=output, ignore_eos=True, detokenize=False)
        request = EngineCoreRequest(
            *(name, np.full(prompt, 7, np.int32), None, params, None, self.now, None, None, None),
            client_index=client,
            external_req_id=name,
        )
        self.servers[client].add_request(request, None)
        engine = min(self.engines, key=Scheduler.get_num_unfinished_requests)
        engine.add_request(Request.from_engine_core_request(request, None))

    def finish(self, rank, scheduled, accepted):
        engine, names = self.engines[rank], list(scheduled.num_scheduled_tokens)

        def sampled(name):
            drafted, tokens = len(scheduled.scheduled_spec_decode_tokens.get(name, ())), 1
            while tokens <= drafted and self.draw.random() < accepted:
                tokens += 1
            return [] if engine.requests[name].is_prefill_chunk else [7] * tokens

        result = ModelRunnerOutput(req_ids=names, sampled_token_ids=list(map(sampled, names)))
        for client, each in engine.update_from_output(scheduled, result).items():
            # As in AsyncLLM's output handler.
            stats = IterationStats() if each.outputs else None
            self.servers[client].process_outputs(each.outputs, each.timestamp, stats)
            self.logger.record(each.scheduler_stats, stats, engine_idx=rank)
        if self.drafts:
            engine.update_draft_token_ids(DraftTokenIds(names, [[7] * self.drafts] * len(names)))


loads = json.loads(Path(sys.argv[2]).read_text())
print(json.dumps({name: Load(**server).run(**load) for name, (server, load) in loads.items()}))
