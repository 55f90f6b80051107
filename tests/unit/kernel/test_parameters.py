"""Users' lists and files with the keys of other kernels and GPUs."""

from itertools import product

import pytest

from moetune import MoetuneError
from moetune._cli.option_files import read_candidate, read_search_space
from moetune._kernel.config import Config
from moetune._kernel.parameters import KEYS, PARAMETERS, Vendor
from moetune._search.space import candidates
from moetune._search.surrogate import MaternKernel
from tests.benchmarkers import Simulated, distance, tune
from tests.samples import FAST, SHAPE, SLOW, work_of, write_json
from tests.world import World

ROCM = FAST.settings() | {
    "num_stages": 0,
    "waves_per_eu": 2,
    "matrix_instr_nonkdim": 16,
    "kpack": 2,
}
ON_AMD = Config.from_settings(ROCM | {"num_stages": 2})
NO_TMA = (("USE_TMA", False),)
TILES = (16, 32, 64, 128, 256)
STOCK_GRID = [
    dict(zip(KEYS, values, strict=True))
    for values in product(TILES, TILES[1:], TILES[2:], (1, 16, 32, 64), (4, 8), (2, 3, 4, 5))
]


def winner(best, kernel_info, **options):
    """Return the config that is written if `best` is the fastest, and all others but one slow."""

    def time(config, call):
        return 100 if config == SLOW else 80 + distance(config, best) + 5 * (config != best)

    return tune(Simulated(time, **kernel_info), tokens=[8], **options).schedule.at(8)


@pytest.mark.parametrize(
    ("vendor", "expected"), [(Vendor.AMD, ON_AMD), (Vendor.NVIDIA, ON_AMD._replace(extra=()))]
)
def test_an_old_rocm_config_runs_with_the_keys_that_the_gpu_takes(tmp_path, vendor, expected):
    space = read_search_space(write_json(tmp_path / "space.json", [ROCM]))
    assert winner(expected, {"vendor": vendor}, search_space=space) == expected
    candidate = read_candidate(write_json(tmp_path / "file.json", {"8": ROCM}))
    how = {"search_space": {"configs": [SLOW.settings()]}, "candidate": candidate}
    assert winner(expected, {"vendor": vendor}, **how) == expected


def test_amds_options_are_searched_on_amd_alone():
    best = Config.from_settings(FAST.settings() | {"waves_per_eu": 2, "kpack": 2})

    def time(config, call):
        return 100 + distance(config, FAST) + 5 * len(set(config.extra) ^ set(best.extra))

    for vendor, expected in {Vendor.AMD: best, Vendor.NVIDIA: FAST}.items():
        assert tune(Simulated(time, vendor=vendor), tokens=[8]).schedule.at(8) == expected


def test_a_wider_warp_holds_a_larger_tile_and_wastes_a_smaller_one():
    large, small = Config(256, 256, 32, 1, 8, 2), Config(16, 16, 32, 1, 4, 2)
    for warp_size, expected in {32: {small}, 64: {large}}.items():
        assert {large, small} & set(candidates(SHAPE, 65_536, warp_size=warp_size)) == expected


def test_values_of_an_extra_key_are_combined_with_the_others():
    values = {key: [value] for key, value in ROCM.items()} | {"waves_per_eu": [0, 1, 2, 3]}
    assert winner(ON_AMD, {"vendor": Vendor.AMD}, search_space={"values": values}) == ON_AMD


@pytest.mark.parametrize("off", [False, 0])
@pytest.mark.parametrize(("taken", "extra"), [(NO_TMA, NO_TMA), ((), ())])
def test_use_tma_is_written_as_a_boolean_and_only_if_the_engine_takes_it(off, taken, extra):
    space = {"configs": [FAST.settings() | {"use_tma": off, "SPLIT_K": 1}]}
    found = winner(FAST._replace(extra=extra), {"optional_keys": taken}, search_space=space)
    assert repr(found) == repr(FAST._replace(extra=extra))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"USE_TMA": 2}, "must be from 0 to 1"),
        ({"kpack": 0}, "from 1 to 4"),
        ({"kpack": True}, "int"),
    ],
)
def test_a_bad_value_of_an_extra_key_is_named(tmp_path, setting, message):
    with pytest.raises(MoetuneError, match=rf"configs\[0\].{next(iter(setting))}.*{message}"):
        read_search_space(write_json(tmp_path / "space.json", [FAST.settings() | setting]))


@pytest.mark.parametrize("key", [name for name, row in PARAMETERS.items() if row.values])
def test_the_surrogate_tells_the_values_of_every_searched_parameter_apart(key):
    configs = [Config.from_settings(FAST.settings() | {key: n}) for n in PARAMETERS[key].values]
    own, *others = MaternKernel(configs).to(0)
    assert own == 1 > max(others)


def test_the_stock_tuners_whole_grid_is_searched(tmp_path):
    best = Config(32, 128, 64, 16, 8, 3)
    space = read_search_space(write_json(tmp_path / "grid.json", STOCK_GRID))
    assert len(space.configs) == 1920
    assert winner(best, {}, search_space=space) == best


def test_a_long_task_reaches_its_pod_in_variables_that_linux_takes():
    candidate = '{"8": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64}}'
    world = World(tuning={"searchSpace": {"configs": STOCK_GRID}, "candidate": candidate})
    assert max(len(v["name"] + v["value"]) for v in world.pod["containers"][0]["env"]) < 2**17 - 1
    work = work_of({"spec": world.pod})
    assert (work.shapes, list(work.options.search_space.configs)) == ((SHAPE,), STOCK_GRID)
    world.succeed()
    assert world.condition("Ready") == ("True", "Tuned")
