import json
import shutil
import subprocess
import sys
from itertools import product

import pytest

from hack.paths import ROOT
from moetune._plugin import source_digest
from moetune._plugin.kernels import KERNELS
from moetune._plugin.log_lines import STANDS_ASIDE
from moetune._plugin.table import (
    Layer,
    Range,
    Table,
    file_name,
    file_text,
    is_table,
    parse,
    read_tables,
)

LAYER = Layer(128, 128, 8, 2048, 768, "silu", "bfloat16", "fp8 by channel")
TILES = {"up.rows": 2, "up.columns": 2048, "up.warps": 4}
TILES |= {"down.rows": 2, "down.columns": 256, "down.warps": 2}
RANGES = tuple(Range(*span, "decode", TILES) for span in ((1, 2), (3, 5), (8, 8)))
TABLE = Table("NVIDIA H200", LAYER, "TritonOrCutlassExperts", "0.36.0", "3.8.0", RANGES)


def test_a_table_covers_its_ranges_and_nothing_else():
    assert [n for n in range(40) if TABLE.at(n)] == [1, 2, 3, 4, 5, 8]
    assert TABLE.summary() == "decode at 1-5, 8"


def test_a_file_does_not_depend_on_the_order_of_parameters():
    turned = [each._replace(parameters=dict(reversed(TILES.items()))) for each in RANGES]
    assert file_text(TABLE._replace(ranges=turned)) == file_text(TABLE)


def test_each_backend_has_its_own_file():
    name, other = file_name(TABLE), file_name(TABLE._replace(experts_class="TritonExperts"))
    assert name != other
    assert is_table(name)


@pytest.mark.parametrize("edit", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_config_map_volume_is_read_once(tmp_path, edit):
    (tmp_path / "..2026_01_01").mkdir()
    (tmp_path / "..data").symlink_to("..2026_01_01")
    (tmp_path / "..data" / file_name(TABLE)).write_bytes(edit(file_text(TABLE)).encode())
    (tmp_path / file_name(TABLE)).symlink_to(f"..data/{file_name(TABLE)}")
    assert read_tables(tmp_path) == [TABLE]


def test_version_1_is_a_table_for_tritons_experts():
    (table,) = read_tables(ROOT / "tests/stored/0.2/tuned")
    assert table[:5] == ("NVIDIA H100 80GB HBM3", LAYER, "TritonExperts", "", "")
    assert table.ranges[:3] == tuple(Range(n, n, "decode", TILES) for n in (1, 2, 4))


def with_range(**changes):
    return {"ranges": [RANGES[0]._asdict() | changes]}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format_version": 3}, "format_version is 3"),
        ({"ranges": []}, "1 to 256 ranges"),
        ({"ranges": [RANGES[0]._asdict()] * 2}, "out of order"),
        ({"layer": {}}, "a field is missing"),
        ({"layer": LAYER._asdict() | {"hidden": 0}}, "sizes"),
        ({"layer": LAYER._asdict() | {"hidden": 2047}}, "does not suit"),
        ({"layer": LAYER._asdict() | {"weights": "int4"}}, "int4"),
        (with_range(first=0), "out of order"),
        (with_range(first=3), "empty"),
        (with_range(last=2.5), "empty"),
        (with_range(last=None), "up to 16 tokens"),
        (with_range(kernel="os"), "no kernel 'os'"),
        (with_range(parameters={}), "its parameters are"),
        (with_range(parameters=TILES | {"up.rows": 12}), "up.rows is 12"),
        (with_range(parameters=TILES | {"up.rows": True}), "up.rows is True"),
        (with_range(parameters=TILES | {"up.columns": 2}), "does not suit"),
    ],
)
def test_a_table_that_is_unsafe_is_refused(changes, reason):
    with pytest.raises(ValueError, match=reason):
        parse(json.dumps(json.loads(file_text(TABLE)) | changes))


def test_a_damaged_file_is_logged_and_the_others_are_read(tmp_path, caplog):
    (tmp_path / file_name(TABLE)).write_text(file_text(TABLE))
    (tmp_path / "moetune-table,cut.json").write_text(file_text(TABLE)[:-9])
    (tmp_path / "moetune-table,gone.json").symlink_to("nowhere")
    assert read_tables(tmp_path) == [TABLE]
    assert caplog.text.count(STANDS_ASIDE) == 2


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=list(KERNELS))
@pytest.mark.parametrize(
    "layer",
    [
        LAYER,
        Layer(512, 512, 10, 2048, 128, "silu", "bfloat16", "unquantized"),
        Layer(128, 128, 8, 4096, 192, "silu", "bfloat16", "fp8 by 64x64"),
        Layer(128, 128, 8, 2048, 96, "silu", "bfloat16", "fp8 by 32x32"),
        Layer(32, 256, 8, 7168, 2048, "silu", "bfloat16", "fp8 by 128x128", clamped=True),
        Layer(8, 8, 2, 4096, 7168, "gelu", "float16", "fp8 by tensor"),
        Layer(128, 128, 4, 2880, 360, "gelu_tanh", "float16", "unquantized"),
    ],
    ids=str,
)
def test_every_candidate_of_a_space_passes_the_check(kernel, layer):
    for tokens in (1, kernel.max_tokens or 64, kernel.max_tokens or 8192):
        space = kernel.space(layer, tokens)
        assert space or (kernel.name, layer.intermediate) == ("grouped", 360)
        for parts in product(*space) if space else ():
            kernel.check(layer, {name: value for part in parts for name, value in part.items()})


def test_a_copy_has_the_same_digest_until_its_source_changes(tmp_path):
    copy = tmp_path / "moetune_vllm_plugin"
    shutil.copytree(ROOT / "vllm_plugin" / copy.name, copy)
    code = "import moetune_vllm_plugin.table; print(moetune_vllm_plugin.source_digest())"

    def digest():  # With -S it finds no installed package, so it needs none.
        return subprocess.check_output([sys.executable, "-Sc", code], cwd=tmp_path, text=True)

    assert digest().strip() == source_digest()
    with (copy / "kernels" / "decode.py").open("a") as file:
        file.write("# changed\n")
    assert digest().strip() != source_digest()
