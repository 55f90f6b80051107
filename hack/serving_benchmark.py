"""Runs `vllm bench serve` against a server on loopback, and prints two such runs side by side."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from hack.engine import Engine
from hack.kubectl import CommandError, Manifest
from hack.processes import Process
from moetune._records.verification import CONTEXT

REQUESTS = {1: 8, 16: 48, 128: 256}  # by concurrency
ANSWER_TOKENS = 128
# By the benchmark's key. A decode step is the time between two tokens, since the time per output
# token also has the prefills of other requests.
_FIGURES = {
    "median_ttft_ms": "time to first token (ms)",
    "median_tpot_ms": "time per output token (ms)",
    "median_itl_ms": "time between tokens (ms)",
    "output_throughput": "throughput (tokens/s)",
}
Figures = dict[int, dict[str, float]]  # by concurrency


def write_tokenizer(folder: Path, size: int) -> None:
    """Write a tokenizer with one word for each token, so that nothing has to be downloaded."""
    model = {"type": "WordLevel", "vocab": {f"t{n}": n for n in range(size)}, "unk_token": "t0"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def benchmark(engine: Engine, port: int, model: str, tokenizer: Path, folder: Path) -> Figures:
    folder.mkdir()
    figures = {}
    for concurrency, requests in REQUESTS.items():
        result = folder / f"{concurrency}.json"
        # Each run has its own seed, or it would find its prompts in the server's prefix cache.
        flags = (
            f"--host=127.0.0.1 --port={port} --model={model} --dataset-name=random --disable-tqdm "
            f"--random-input-len={CONTEXT} --random-output-len={ANSWER_TOKENS} --num-warmups=2 "
            f"--max-concurrency={concurrency} --num-prompts={requests} --seed={concurrency} "
            f"--save-result --result-filename={result.name}"
        )
        command = [*engine.vllm, "bench", "serve", f"--tokenizer={tokenizer}", *flags.split()]
        process = Process(command, result.with_suffix(".log"), engine.env)
        try:
            process.popen.wait()
        finally:
            process.stop()
        found = json.loads(result.read_text()) if result.exists() else {}
        if found.get("total_output_tokens") != requests * ANSWER_TOKENS:
            raise CommandError(
                f"Not every request was answered:\n{process.log.read_text()[-3000:]}"
            )
        figures[concurrency] = {key: found[key] for key in _FIGURES}
    return figures


def comparison(before: Figures, after: Figures, steps: Sequence[Manifest]) -> list[str]:
    """Return a table's lines. `steps` are those of the job's verification."""
    decodes: Mapping[int, Manifest] = {s["size"]: s for s in steps if s["phase"] == "decode"}
    lines = [f"{'concurrency':>11}  {'median':28}{'before':>9}{'after':>9}{'gain':>7}  predicted"]
    for concurrency in before:
        for key, title in _FIGURES.items():
            old, new = before[concurrency][key], after[concurrency][key]
            gain = old / new if key.endswith("_ms") else new / old
            step = decodes.get(concurrency) if key == "median_itl_ms" else None
            predicted = f"  {step['beforeMs'] / step['afterMs']:.2f}x" if step else ""
            lines.append(f"{concurrency:11}  {title:28}{old:9.2f}{new:9.2f}{gain:6.2f}x{predicted}")
    return lines
