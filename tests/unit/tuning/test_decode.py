"""Choosing the decode kernel by token count, on simulated timings."""

import json
from dataclasses import replace

import pytest

from benchmarks.decode_kernel import audit
from moetune import MoetuneError, Result
from moetune._formats.vllm_decode import file_name
from moetune._kernel.decode_config import DecodeConfig, DecodeTile
from moetune._output.html import render_report
from moetune._records.gain import gain_of, headline
from moetune._records.options import Lora, Options
from moetune._tuning.decode import with_decode
from moetune._tuning.shape import fingerprint
from moetune._worker.vllm.plugin.decode_files import read_choices
from tests.benchmarkers import Simulated, tune_and_store
from tests.samples import H100, H100_FILE, SHAPE, against, decoding, environment, result

BEST = DecodeConfig(DecodeTile(8, 512, 2), DecodeTile(4, 256, 4))
TOKENS = (1, 2, 4, 16, 64)


def time(config, call):
    if (decode := DecodeConfig.unpack(config)) is None:
        return 100
    if call.tokens == 2 and call.held_out and call.skewed:
        return 110
    return 20 * call.tokens + sum(
        5 for tile, best in zip(decode, BEST, strict=True) if tile != best
    )


def tuned(time=time, shape=SHAPE, tokens=TOKENS, lora=None, **kernel_info):
    benchmarker = Simulated(time, **kernel_info)
    whole = tune_and_store(benchmarker, shape, tokens=tokens, effort="quick", decode_kernel=True)
    options = whole.options.model_copy(update={"lora": lora})
    part = with_decode(benchmarker, whole.shapes[0], options, lambda text: None)
    return Result.model_validate_json(
        whole.model_copy(update={"shapes": (part,)}).model_dump_json()
    )


def test_it_is_chosen_only_where_it_passes_the_test_and_the_plugin_reads_just_that(
    tmp_path, monkeypatch
):
    done = tuned(rooflines={1: 10})
    assert done.shapes[0].decode.table == {1: BEST, 4: BEST}
    done.write(tmp_path)
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    (((gpu, layer), table),) = read_choices().items()
    assert (gpu, layer.hidden, layer.top_k, table) == (H100, 2048, 8, {1: BEST, 4: BEST})
    assert done.files()[H100_FILE] == done.without_decode().files()[H100_FILE]
    assert gain_of(done).layer == pytest.approx((5 * 1.25) ** (1 / 5))
    assert headline(done).endswith("the tuned files and the plugin's decode kernel.")
    assert "<td>100.0</td><td>20.0</td><td>5.000x</td><td>2.00x</td>" in render_report(done)

    result().write(tmp_path)
    assert read_choices() == {}


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"shape": replace(SHAPE, dtype="int8_w8a8")}, "does not take int8_w8a8"),
        ({"shape": replace(SHAPE, gated=False, activation="relu2")}, "only gated SiLU and GELU"),
        ({"shape": replace(SHAPE, bias=True)}, "a bias"),
        ({"lora": Lora(max_loras=[1], ranks=[8])}, "LoRA"),
        ({"tokens": (64,)}, "up to 16 tokens"),
        ({"why_no_decode": "it does not know vLLM 0.26"}, "does not know vLLM 0.26"),
        ({"time": lambda config, call: 100 if config.block_m else None}, "none of its configs ran"),
    ],
)
def test_where_it_cannot_run_the_tuning_stands_and_says_why(how, why):
    done = tuned(**how)
    assert why in done.shapes[0].decode.problem
    assert (len(done.files()), why in render_report(done)) == (1, True)


def test_the_benchmark_shows_a_choice_that_loses_on_new_routings():
    again = Simulated(lambda config, call: 100 if config.block_m else 50 * call.tokens)
    found = audit(again, tuned().shapes[0])["over_tuned_triton"]
    assert found == {1: 2, 2: 1, 4: 0.5, 16: 1}


def test_it_can_make_triton_the_fastest_backend():
    plain, faster = gain_of(against(0.9, 1)), gain_of(decoding(against(0.9, 1)))
    assert (plain.backend, plain.decode_kernel) == (None, False)
    assert (faster.backend, faster.decode_kernel) == ("triton", True)
    assert faster.layer == pytest.approx(1.8**0.5)


def test_an_earlier_tuning_is_reused_for_it():
    prints = {fingerprint(environment(), SHAPE, Options(decode_kernel=on)) for on in (False, True)}
    assert len(prints) == 1


def test_layers_that_share_a_config_files_name_do_not_share_this_one():
    changes = ({}, {"hidden": 4096}, {"top_k": 4}, {"activation": "gelu"}, {"remote_experts": 8})
    assert len({file_name(replace(SHAPE, **each), H100) for each in changes}) == len(changes)


def test_a_result_with_an_impossible_tile_is_refused(tmp_path):
    body = json.loads(decoding(result()).model_dump_json())
    body["shapes"][0]["decode"]["rows"][0]["config"][0][1] = 2**40
    (tmp_path / "result.json").write_text(json.dumps(body))
    with pytest.raises(MoetuneError, match="no power of two up to 4,096"):
        Result.read(tmp_path / "result.json")
