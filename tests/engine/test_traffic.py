"""Holds the steps that moetune derives from a /metrics page against those that vLLM scheduled."""

import json
import math
from collections import Counter
from itertools import pairwise

import pytest

from moetune._planning.server_args import ServerArgs
from moetune._records.options import DEFAULT_TOKENS
from moetune._records.traffic import Traffic
from tests.engine.test_one_rank import TINY
from tests.samples import write_json

CHAT = {"prompt": [300, 3000], "output": [80, 320]}
LOADS = {
    "chat": ({}, CHAT | {"phases": [[48, 400]]}),
    "DP 8": ({"ranks": 8}, {"phases": [[512, 100]], "prompt": [2, 4], "output": [200, 400]}),
    "DP 4": ({"ranks": 4}, CHAT | {"phases": [[64, 300]]}),
    "one API server": ({"ranks": 2, "api_servers": 1}, CHAT | {"phases": [[32, 300]]}),
    "chunks": ({"limit": 1024}, CHAT | {"phases": [[8, 800]], "prompt": [6000, 10000]}),
    "drafts": ({"drafts": 4}, {"phases": [[24, 300]], "prompt": [8, 32], "output": [400, 900]}),
}
FLAGS = {"ranks": "-dp", "api_servers": "-asc", "limit": "--max-num-batched-tokens"}


@pytest.fixture(scope="module")
def served(in_vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    write_json(folder / "config.json", TINY | {"max_position_embeddings": 16384})
    (folder / "loads.json").write_text(json.dumps(LOADS))
    return in_vllm("drive_traffic.py", folder, folder / "loads.json", VLLM_HOST_IP="127.0.0.1")[0]


def octaves_between(*weights):
    """How far the time of a made-up layer must move between token counts, on average."""

    def share_up_to(weights, bound):
        times = {n: w * (340 - 300 * math.exp(-n / 16) + n / 4) for n, w in weights.items()}
        return sum(us for n, us in times.items() if n <= bound) / sum(times.values())

    return sum(
        abs(share_up_to(weights[0], low) - share_up_to(weights[1], low)) * math.log2(high / low)
        for low, high in pairwise(DEFAULT_TOKENS)
    )


@pytest.mark.parametrize("name", LOADS)
def test_the_derived_steps_are_near_those_that_ran(served, name):
    server, real = LOADS[name][0], Counter()
    for tokens, count in served[name]["steps"].items():
        real[min(DEFAULT_TOKENS, key=lambda n: abs(n - int(tokens)))] += count
    args = ServerArgs.parse("vllm", [f"{FLAGS[k]}={v}" for k, v in server.items() if k in FLAGS])
    traffic = Traffic.observed(args.steps_in(served[name]["page"]), server.get("ranks", 1))
    print(error := octaves_between(real, traffic.weights(DEFAULT_TOKENS)))
    assert error < 0.75
