"""Starts the real `vllm serve` on random weights, on loopback."""

import json
import os
import socket
import sys
from urllib.request import Request, urlopen

from hack.processes import Process, wait_for

REST_OF_MODEL = {
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "norm_topk_prob": True,
}
OFFLINE_ENGINE = {
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
QUICK_START = [
    *(
        "--load-format=dummy",
        "--skip-tokenizer-init",
        "--tokens-only",
        "--enforce-eager",
        "--max-model-len=1024",
    ),
    *("--attention-backend=TRITON_ATTN", "--gpu-memory-utilization=0.2", "--max-num-seqs=4"),
    f"--kv-cache-memory-bytes={2**28}",  # Its own estimate fails on a GPU that others use.
]


def serve_and_generate(arguments, tuned, log):
    """Serve with the files in `tuned`, and return the number of tokens that a request gets."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    env = os.environ | OFFLINE_ENGINE | {"VLLM_TUNED_CONFIG_FOLDER": str(tuned)}
    server = Process([*command, "--host=127.0.0.1", f"--port={port}", *QUICK_START], log, env)

    def has_started():
        assert server.popen.poll() is None, log.read_text()[-5000:]
        return "Application startup complete" in log.read_text()

    try:
        wait_for("vLLM", has_started, 600)
        body = {"token_ids": list(range(100))}
        body["sampling_params"] = {"max_tokens": 4, "ignore_eos": True, "detokenize": False}
        url, headers = f"http://127.0.0.1:{port}/inference/v1/generate", {}
        headers["Content-Type"] = "application/json"
        with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=300) as answer:
            return len(json.load(answer)["choices"][0]["token_ids"])
    finally:
        server.stop()
