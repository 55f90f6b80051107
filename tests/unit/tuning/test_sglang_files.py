"""SGLang's two files, on a simulated kernel."""

import json

import pytest

from moetune import MoetuneError, Result
from moetune._kernel.config import DOWN_OFF, Config, ConfigByTokens
from moetune._kernel.setup import DownFile
from moetune._records.options import Options
from moetune._records.search_space import SearchSpace
from tests.benchmarkers import Simulated, always, distance, tune_and_store
from tests.samples import (
    FAST,
    H100_FILE,
    SLOW,
    result,
)

TMA, OFF = (("USE_TMA", True),), Config.from_settings(DOWN_OFF)
MAIN = f"configs/triton_3_6_0/{H100_FILE}"
DOWN = MAIN.replace(".json", "_down.json")


def kernel(up, down, bundled=OFF):
    """Simulate projections that are fastest with the configs `up` and `down`."""
    file = DownFile(always(bundled), independent=True)

    def time(config, call):
        served = config.with_down(None), file.served(config, call.tokens)
        assert served[0].block_m == served[1].block_m
        pairs = zip(served, (up, down), strict=True)
        return 100 + sum(4 * distance(c, best) + 5 * (c.extra != best.extra) for c, best in pairs)

    return Simulated(time, engine="sglang", down=file, optional_keys=TMA, max_block_k=128)


def tuned(benchmarker, **options):
    return tune_and_store(benchmarker, tokens=(64,), engine="sglang", **options)


def at(tuning, tokens):
    """What each file gives."""
    tables = map(json.loads, tuning.files().values())
    configs = [{int(n): Config.from_settings(c) for n, c in table.items()} for table in tables]
    return [ConfigByTokens.nearest(each).at(tokens) for each in configs]


def test_tma_is_tried_on_the_best_config():
    best = FAST._replace(extra=TMA)
    tuning = tuned(kernel(best, best))
    assert (at(tuning, 64), at(tuning, 8)) == ([best], [SLOW])


def test_tma_is_also_tried_on_the_users_own_configs():
    plain = Config(16, 64, 128, 1, 4, 3)
    best = plain._replace(extra=TMA)
    tuning = tuned(kernel(best, best), search_space={"configs": [plain.settings()]})
    assert at(tuning, 64) == [best]


def test_the_down_file_is_left_out_where_the_up_config_serves_as_well(tmp_path):
    tuned(kernel(FAST, FAST, bundled=FAST._replace(block_n=64))).write(tmp_path)
    older = (tmp_path / DOWN).parent.rename(tmp_path / "configs" / "triton_3_5_0")
    tuning = tuned(kernel(FAST, FAST))
    tuning.write(tmp_path)
    assert list(tuning.files()) == [MAIN]
    # SGLang would fall back to it.
    assert sorted(path.suffix for path in older.iterdir()) == [".json", ".old"]


def test_a_bundled_down_file_is_always_replaced_since_it_would_pair_with_ours():
    bundled = Config(64, 32, 32, 8, 4, 3, TMA)
    served = bundled._replace(block_m=FAST.block_m)
    tuning = tuned(kernel(FAST, served, bundled))
    assert list(tuning.files()) == [MAIN, DOWN]
    assert (tuning.shapes[0].rows[0].after_us, at(tuning, 64)) == (100, [FAST, served])
    assert at(tuning, 8) == [SLOW, bundled._replace(block_m=16)]


def test_a_block_k_that_would_give_wrong_numbers_is_never_tried():
    benchmarker, deep = kernel(FAST, FAST), FAST._replace(block_k=256).settings()
    tuned(
        benchmarker, search_space=SearchSpace(configs=[deep, FAST.settings()]), candidate={1: deep}
    )
    assert max(config.block_k for config, _ in benchmarker.trials) == 128


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"num_stages":3', '"num_stages":3,"SPLIT_K":1', "no key of SGLang's kernel"),
        ('"3.6.0"', '"3.6.0/../x"', "would crash on a folder"),
        ('"engine":"sglang","engine_version"', '"engine":"vllm","engine_version"', "not of the"),
    ],
)
def test_a_result_that_would_crash_sglang_is_refused(tmp_path, old, new, message):
    text = result(options=Options(engine="sglang")).model_dump_json()
    (tmp_path / "result.json").write_text(text.replace(old, new))
    with pytest.raises(MoetuneError, match=message):
        Result.read(tmp_path / "result.json")
