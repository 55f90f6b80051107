"""For each case, asks vLLM's own loader for its config at many token counts."""

import json
import logging
import os
import sys
from pathlib import Path

import hopper
from vllm.model_executor.layers.fused_moe import fused_moe

from benchmarks.vllm_choices import Choices
from moetune._formats.vllm import file_name, file_text
from moetune._kernel.config import Config
from moetune._kernel.shape import Shape
from moetune._worker.vllm import lookup

TOKENS = [*range(1, 2100), 4096, 16384, 16511, 16512, 70000]


def choices(case, folder):
    """Not through `lookup`, so that a mistake there cannot hide itself."""
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = folder
    fused_moe.get_moe_configs.cache_clear()
    shape = case["shape"]
    experts, width, hidden = shape["experts"], shape["intermediate"], shape["hidden"]
    pack = 2 if case["tag"] == "int4_w4a16" else 1
    sizes = (experts, 2 * width, hidden // pack), (experts, hidden, width // pack), shape["top_k"]
    block = [0, shape["group_size"]] if shape["group_size"] else shape["block_shape"]
    found = {n: fused_moe.try_get_optimal_moe_config(*sizes, case["tag"], n, block) for n in TOKENS}
    return {n: {k: v for k, v in config.items() if k != "SPLIT_K"} for n, config in found.items()}


logging.basicConfig(level=logging.INFO)
answers = []
for case in json.loads(sys.argv[1]):
    hopper.pretend(case["device"])
    shape, answer = Shape(**case["shape"]), {"without": choices(case, "/nonexistent")}
    if "winner" in case:
        by_tokens, answer["source"] = lookup.baseline(shape)
        table = by_tokens.replace(49, 80, Config(*case["winner"][:6])).table([64])
        text = file_text({n: config.settings() for n, config in table.items()}, "3.6.0")
        Path(case["folder"], file_name(shape, case["device"])).write_text(text)
        found = Choices().at(shape, [48, 49], case["folder"])
        answer["audited"] = [[config.settings() for config in each] for each in found]
    answers.append(answer | {"with": choices(case, case["folder"])})
print(json.dumps(answers))
