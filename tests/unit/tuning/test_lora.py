"""The tuning of the LoRA kernels, on simulated ones."""

import json
from dataclasses import replace

import pytest

from moetune import MoetuneError, plan
from moetune._kernel.lora_config import KERNELS, NAIVE, LoraConfig, Tile
from moetune._kernel.setup import LoraKernelInfo
from moetune._output.console import print_result
from moetune._records.options import Lora, Options
from tests.benchmarkers import Simulated, always, tune_and_store
from tests.samples import (
    PLAIN_LORA,
    QWEN,
    SHAPE,
    SLOW,
    result,
)

BASELINE = PLAIN_LORA._replace(block_m=32)
SHRINK, EXPAND = Tile(16, 512, 1, 8, 3, 4), Tile(256, 16, 1, 4, 2)
BEST = LoraConfig(16, (SHRINK, EXPAND, SHRINK._replace(split_k=2), EXPAND))
FILES = [f"NVIDIA_H100_80GB_HBM3_FUSED_MOE_LORA_{kernel.upper()}.json" for kernel in KERNELS]


def time(packed, call):
    """Tiles count up to 64 tokens. vLLM skips the sort up to 16, which pays up to 70."""
    if call.spec.adapters is None:
        return 100
    config, tokens = LoraConfig.unpack(packed), call.tokens
    if config.tiles[0].split_k == 16:
        return None
    block_m = 16 if tokens <= 64 else 32
    us = 100 + 20 * abs(config.block_m.bit_length() - block_m.bit_length())
    if tokens <= 64:
        pairs = zip(sum(config.tiles, ()), sum(BEST.tiles, ()), strict=True)
        us += sum(3 * abs(a.bit_length() - b.bit_length()) for a, b in pairs)
    naive = tokens <= 16 if config.naive is None else config.naive
    return us + 30 * (naive != (tokens <= 70))


def tuned(last_naive=16, ranks=(16,)):
    lora = LoraKernelInfo(
        without_lora_files=PLAIN_LORA.pack(),
        uses_tiles=(8, 64),
        steps=(17, 65),
        last_naive=last_naive,
    )
    benchmarker = Simulated(
        time, baseline=lambda spec: always(BASELINE.pack() if spec.adapters else SLOW), lora=lora
    )
    space, adapters = {"configs": [SLOW.settings()]}, Lora(max_loras=(8,), ranks=ranks)
    return tune_and_store(benchmarker, tokens=(8, 64, 512), search_space=space, lora=adapters)


@pytest.fixture(scope="module")
def tuning():
    return tuned()


def test_each_kernel_finds_its_own_tile_and_other_counts_keep_vllms_choice(tuning):
    (lora,) = tuning.shapes[0].lora
    sizes = {n: LoraConfig.unpack(lora.schedule.at(n)) for n in (1, 8, 64, 65, 512)}
    for count in (8, 64):
        assert [t._replace(num_stages=0) for t in sizes[count].tiles] == [
            t._replace(num_stages=0) for t in BEST.tiles
        ]
    assert sizes[1] == sizes[512] == BASELINE
    assert sizes[65]._replace(naive=None) == BASELINE  # The winner at 64 loses there.


def test_the_flag_is_written_only_where_it_wins_and_gains_are_told_apart(tuning):
    (lora,) = tuning.shapes[0].lora
    flags = {n: LoraConfig.unpack(lora.schedule.at(n)).naive for n in (8, 56, 57, 65, 80, 512)}
    assert flags == {8: None, 56: None, 57: True, 65: True, 80: None, 512: None}
    assert [(row.after_us, row.plugin_us) for row in lora.rows] == [
        (100, 100),
        (130, 100),
        (100, 100),
    ]
    assert (lora.rows[-1].before_us, lora.rows[-1].unfiled_us) == (100, 120)


def test_no_flag_is_searched_where_the_plugin_would_do_nothing():
    done = tuned(last_naive=None)
    assert {row.plugin_us for row in done.shapes[0].lora[0].rows} == {None}
    assert NAIVE not in "".join(done.files().values())


def test_the_four_files_agree_on_block_m_for_every_layout():
    files = tuned(ranks=(16, 64)).files()
    assert list(files)[1:] == FILES
    block_m = [
        {
            (n, r): next(iter(by_width["2048"].values()))["block_m"]
            for n, by_rank in by_count.items()
            for r, by_width in by_rank.items()
        }
        for name in FILES
        for by_count in json.loads(files[name])["8"].values()
    ]
    assert len(block_m) == 6
    assert all(each == block_m[0] for each in block_m)
    assert {rank for _, rank in block_m[0]} == {"16", "64"}


def test_the_table_shows_what_the_variable_alone_costs(tuning, capsys):
    print_result(tuning)
    shown = capsys.readouterr().out
    assert "for --max-loras 8 --max-lora-rank 16 only" in shown
    assert ["512", "100.0", "120.0", "100.0", "100.0", "1.000x"] in map(
        str.split, shown.splitlines()
    )
    print_result(result())
    assert "Not for a server with --enable-lora" in capsys.readouterr().out


def test_shapes_that_the_files_cannot_tell_apart_are_refused():
    options = Options(lora=Lora(max_loras=(1,), ranks=(16,)))
    options.check([SHAPE, replace(SHAPE, intermediate=384)])
    with pytest.raises(MoetuneError, match="cannot tell apart"):
        options.check([SHAPE, replace(SHAPE, experts=64, remote_experts=64)])


@pytest.mark.parametrize(("family", "slices"), [("qwen3_moe", 2), ("qwen3_vl_moe_text", 1)])
def test_the_adapters_layout_is_the_models(tmp_path, family, slices):
    (tmp_path / "config.json").write_text(json.dumps(QWEN | {"model_type": family}))
    assert plan(tmp_path, lora=True)[0].lora_slices == slices
    assert plan(tmp_path) == [SHAPE]


def test_a_model_whose_experts_read_no_config_is_told_how_to_tune_its_adapters(tmp_path):
    config = QWEN | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(MoetuneError, match="add --quantization none"):
        plan(tmp_path, lora=True)
    assert plan(tmp_path, lora=True, quantization="none") == [SHAPE]
