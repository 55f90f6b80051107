"""The estimate of how long vLLM's own tuner takes, on a grid whose total is known."""

import random
from itertools import product

import pytest

from benchmarks.against_vllm import extrapolate
from moetune._kernel.parameters import KEYS

TILES = (16, 32, 64, 128, 256)
AXES = (TILES, TILES[1:], TILES[2:], (1, 16, 32, 64), (4, 8), (2, 3, 4, 5))
GRID = [dict(zip(KEYS, values, strict=True)) for values in product(*AXES)]


def cost(config):
    tile = config["BLOCK_SIZE_M"] * config["BLOCK_SIZE_N"] / config["num_warps"]
    return (4 + tile / 500) * random.Random(str(config)).uniform(0.8, 1.2)


def test_a_few_dear_configs_do_not_decide_the_estimate():
    timed = []
    found = extrapolate(GRID, lambda config: timed.append(config) or cost(config), 16)
    assert (found["grid"], found["sampled"]) == (1920, len(timed))
    assert found["seconds"] == pytest.approx(sum(map(cost, GRID)), rel=0.1)
    assert 0 < found["standard_error"] < 0.1 * found["seconds"]
