"""A stand-in for the whole engine. Its faults are chosen by --moe-backend."""

import os
from importlib import import_module, metadata

from moetune._base.errors import MoetuneError
from moetune._formats.vllm_decode import ACTIVE
from moetune._kernel.protocol import WorkerFactory, Workers
from tests.samples import H100_FILE

GPU_BYTES = 100
WORKERS = Workers(
    WorkerFactory("tests.faulty_engine", "DefaultTimer"),
    None,
    needs_gpu=False,
    asker=WorkerFactory(__name__, "Asker"),
    server=WorkerFactory(__name__, "Server"),
)


class Asker:
    def layers(self, files, flags):
        raise MoetuneError("it is not real")

    def memory(self, files, flags):
        return 20 + files["config.json"]["num_hidden_layers"], GPU_BYTES


class Server:
    def start(self, model, arguments, batches, prompts):
        assert model["config.json"].get("num_hidden_layers", 0) + 20 <= GPU_BYTES
        self.backend, self.experts = arguments.get("moe_backend", "auto"), 1
        if self.backend == "absent":
            raise MoetuneError("vLLM did not start: no such kernel")
        folder = self.backend == "triton" and os.getenv("VLLM_TUNED_CONFIG_FOLDER")
        if folder:
            print(f"Using configuration from {folder}/{H100_FILE} for MoE layer.", flush=True)
        plugins = metadata.entry_points(group="vllm.general_plugins")
        if folder and plugins and import_module(next(iter(plugins)).module).read_choices():
            print(ACTIVE, flush=True)
        self.is_fast = bool(folder) or self.backend in ("cutlass", "wrong", "nan")
        return {"absent_ranks": arguments.get("tensor_parallel_size", 1) - 1}

    def decode(self, batch):
        return {"wall": [ms * (0.8 if self.is_fast else 1) for ms in (9.9, 10, 10.1)], "GPU": []}

    def prefill(self, tokens):
        times = {"wall": (40, 50, 60), "GPU": (29.99, 30, 30.01)}
        return {c: [ms * (0.99 if self.is_fast else 1) for ms in each] for c, each in times.items()}

    def site_packages(self):
        return "/opt/venv/lib/python3.12/site-packages"

    def keep_logits(self):
        pass

    def silence_experts(self):
        self.experts = 0

    def logits(self, phase, size):
        off = {"wrong": phase == "prefill", "nan": float("nan"), "auto": 0}.get(self.backend, 0.05)
        return [3 + self.experts + off, 4]
