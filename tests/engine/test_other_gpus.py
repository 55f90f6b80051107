"""Compiles for GPUs on which moetune has never run. Nothing is launched or timed here."""

import json

import pytest

from moetune._kernel.parameters import Vendor, compiler_options
from moetune._search.bayesian import opening_configs
from moetune._search.space import candidates
from tests.samples import SHAPE

# Triton's target, and the shared memory that a block may have.
GPUS = {
    "sm80": (("cuda", 80, 32), 166_912),
    "sm89": (("cuda", 89, 32), 101_376),
    "sm120": (("cuda", 120, 32), 101_376),
    "gfx942": (("hip", "gfx942", 64), 65_536),
}
AMD_OPTIONS = {row.name: row.values[-1] for row in compiler_options(Vendor.AMD)}


@pytest.fixture(scope="module")
def builds(in_vllm):
    cases = {}
    for name, (target, memory) in GPUS.items():
        opening = opening_configs(candidates(SHAPE, memory, warp_size=target[2]))
        cases[name] = target, [config.settings() for config in opening]
    cases["AMD's options"] = GPUS["gfx942"][0], [cases["gfx942"][1][0] | AMD_OPTIONS]
    found, _ = in_vllm("compile_for_target.py", json.dumps(list(cases.values())))
    return dict(zip(cases, found, strict=True))


@pytest.mark.parametrize("gpu", GPUS)
def test_the_opening_configs_compile_and_fit_its_shared_memory(builds, gpu):
    assert len(builds[gpu]) >= 7
    assert {(build["arch"], build["binary"]) for build in builds[gpu]} == {(gpu, True)}
    assert max(build["shared"] for build in builds[gpu]) <= GPUS[gpu][1]


def test_amds_options_reach_its_compiler(builds):
    assert builds["AMD's options"][0].items() >= AMD_OPTIONS.items()
