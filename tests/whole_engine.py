"""A stand-in for the whole engine. Its faults are chosen by --moe-backend."""

import json
import os
from importlib import import_module, metadata
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._kernel.engine_steps import DEFAULT_ALL_TO_ALL, EngineSettings
from moetune._kernel.protocol import WorkerFactory, Workers
from moetune._plugin.log_lines import SERVES
from tests.samples import H100_FILE

GPU_BYTES = 100
SITE = "/opt/venv/lib/python3.12/site-packages"
STARTS = "TEST_STARTS"  # names a file that gets a line for each start
WORKERS = Workers(
    WorkerFactory("tests.faulty_engine", "DefaultTimer"),
    None,
    needs_gpu=False,
    asker=WorkerFactory(__name__, "Asker"),
    server=WorkerFactory(__name__, "Server"),
)


def serves_with_plugin(backend):
    """Log as the plugin does, if it is installed and has a table for this backend."""
    folder, found = os.getenv("VLLM_TUNED_CONFIG_FOLDER"), []
    for plugin in metadata.entry_points(group="vllm.general_plugins") if folder else ():
        tables = import_module(f"{plugin.module}.table").read_tables(Path(folder))
        found += [each for each in tables if backend.lower() in each.experts_class.lower()]
    for table in found:
        print(f"{SERVES}{table.layer}: {table.summary()}", flush=True)
    return bool(found)


class Asker:
    """The model's config says what vLLM would find out for itself."""

    def layers(self, files, flags):
        raise MoetuneError("it is not real")

    def memory(self, files, flags):
        return 20 + files["config.json"]["num_hidden_layers"], GPU_BYTES

    def settings(self, files, flags):
        config, given = files["config.json"], dict(f.partition("=")[::2] for f in flags)
        by_itself = DEFAULT_ALL_TO_ALL if "--moe-backend" in given else config.get("all_to_all")
        return EngineSettings(
            all_to_all=given.get("--all2all-backend", by_itself or DEFAULT_ALL_TO_ALL),
            graph_sizes=() if "--enforce-eager" in given else (1, 2, 4, *range(8, 513, 8)),
            max_length=config.get("max_position_embeddings", 40960),
            tokens_per_sequence=1 + int(given.get("--spec-tokens", 0)),
            site_packages=config.get("site_packages", SITE),
        )


class Server:
    def start(self, model, arguments):
        self.config = json.loads(Path(model, "config.json").read_text())
        assert self.config.get("num_hidden_layers", 0) + 20 <= GPU_BYTES
        self.backend = arguments.get("moe_backend", "auto")
        if draft := arguments.get("speculative_config", {}).get("model"):
            assert Path(draft, "config.json").is_file()
        if STARTS in os.environ:
            with Path(os.environ[STARTS]).open("a") as starts:
                print(json.dumps({"model": model} | arguments, default=sorted), file=starts)
        if self.backend == "absent":
            raise MoetuneError("vLLM did not start: no such kernel")
        folder = self.backend == "triton" and os.getenv("VLLM_TUNED_CONFIG_FOLDER")
        if folder:
            print(f"Using configuration from {folder}/{H100_FILE} for MoE layer.", flush=True)
        has_plugin = serves_with_plugin("Triton" if self.backend == "triton" else "Cutlass")
        self.is_fast = bool(folder) or has_plugin or self.backend in ("cutlass", "wrong", "nan")
        return arguments.get("tensor_parallel_size", 1) - 1

    def decode(self, batch, context):
        if batch * context > self.config.get("kv_tokens", 2**30):
            return None
        times = [ms * (0.8 if self.is_fast else 1) for ms in (9.9, 10, 10.1)]
        return {"wall": times, "GPU": times}

    def prefill(self, tokens):
        times = {"wall": (40, 50, 60), "GPU": (29.99, 30, 30.01)}
        return {c: [ms * (0.98 if self.is_fast else 1) for ms in each] for c, each in times.items()}

    def save_outputs(self, path, sizes):
        if self.config.get("has_own_layer"):
            raise TypeError("forward() takes other arguments")
        Path(path).write_text(str(sizes))

    def compare_outputs(self, path, sizes):
        assert Path(path).read_text() == str(sizes)
        return {"wrong": 1, "nan": float("inf")}.get(self.backend, 0.05)
