"""Starts the real engine on a model folder with random weights, and generates a few tokens."""

import sys

from vllm import LLM, SamplingParams

llm = LLM(
    sys.argv[1],
    load_format="dummy",
    skip_tokenizer_init=True,
    moe_backend="triton",
    attention_backend="TRITON_ATTN",
    enforce_eager=True,
    max_model_len=1024,
    gpu_memory_utilization=0.2,
    kv_cache_memory_bytes=2**28,  # Its own estimate fails on a GPU that others use.
)
params = SamplingParams(max_tokens=4, ignore_eos=True, detokenize=False)
(answer,) = llm.generate([{"prompt_token_ids": list(range(100))}], params)
print(f"generated {len(answer.outputs[0].token_ids)} tokens")
