"""The LoRA kernels' tuning, on a bench whose truth is known, and which pods get its files."""

import json
from dataclasses import replace

import pytest

from moetune import MoetuneError, Result, plan
from moetune._kernel import benchmark as _bench
from moetune._kernel.benchmark import Failure, Timing
from moetune._kernel.config import Schedule
from moetune._kernel.lora_config import KERNELS, NAIVE, LoraConfig, Tile
from moetune._kernel.setup import LoraSetup, Setup
from moetune._output.console import print_result
from moetune._records.options import Lora, Options, SearchSpace
from moetune._tuning.shape import Watch, tune_shape
from moetune_operator._injection.inject import inject
from moetune_operator._kube.nodes import Node
from tests.samples import (
    H100,
    H200,
    IMAGE,
    PLAIN_LORA,
    QWEN,
    SHAPE,
    SLOW,
    environment,
    result,
    work_of,
)
from tests.unit.world import NVIDIA, PRODUCT, World

THEIRS = PLAIN_LORA._replace(block_m=32)
SHRINK, EXPAND = Tile(16, 512, 1, 8, 3, 4), Tile(256, 16, 1, 4, 2)
BEST = LoraConfig(16, (SHRINK, EXPAND, SHRINK._replace(split_k=2), EXPAND))
FILES = [f"NVIDIA_H100_80GB_HBM3_FUSED_MOE_LORA_{kernel.upper()}.json" for kernel in KERNELS]


class Bench(_bench.Bench):
    """Tiles count up to 64 tokens. vLLM skips the sort up to 16, which pays up to 70."""

    environment = environment()

    def __init__(self, last_naive=16):
        self.last_naive = last_naive

    def load(self, load):
        self.lora = load.adapters is not None
        tiled = tuple(count for count in load.tokens if count <= 64)
        lora = LoraSetup(
            unfiled=PLAIN_LORA.pack(), tiled=tiled, steps=(17, 65), last_naive=self.last_naive
        )
        theirs = Schedule.of([(1, THEIRS.pack() if self.lora else SLOW)])
        return Setup(baseline=theirs, baseline_source="heuristic", lora=lora)

    def run(self, heats):
        return [{config: self.time(config, heat) for config in heat.configs} for heat in heats]

    def time(self, packed, heat):
        if not self.lora:
            return Timing(((100,) * heat.rounds,))
        config, tokens = LoraConfig.unpack(packed), heat.tokens
        if config.tiles[0].split_k == 16:
            return Failure("wrong output")
        height = 16 if tokens <= 64 else 32
        us = 100 + 20 * abs(config.block_m.bit_length() - height.bit_length())
        if tokens <= 64:
            pairs = zip(sum(config.tiles, ()), sum(BEST.tiles, ()), strict=True)
            us += sum(3 * abs(a.bit_length() - b.bit_length()) for a, b in pairs)
        naive = tokens <= 16 if config.naive is None else config.naive
        return Timing(((us + 30 * (naive != (tokens <= 70)),) * heat.rounds,))


def tuned(bench, ranks=(16,)):
    space, lora = SearchSpace(configs=[SLOW.settings()]), Lora(max_loras=(8,), ranks=ranks)
    options = Options(tokens=(8, 64, 512), search_space=space, lora=lora)
    part = tune_shape(bench, SHAPE, options, Watch())
    whole = result(options=options).model_copy(update={"shapes": (part,)})
    return Result.model_validate_json(whole.model_dump_json())


@pytest.fixture(scope="module")
def tuning():
    return tuned(Bench())


def test_each_kernel_finds_its_own_tile_and_other_counts_keep_vllms_choice(tuning):
    (lora,) = tuning.shapes[0].lora
    sizes = {n: LoraConfig.unpack(lora.schedule.at(n)) for n in (1, 8, 64, 65, 512)}
    for count in (8, 64):
        assert [t._replace(num_stages=0) for t in sizes[count].tiles] == [
            t._replace(num_stages=0) for t in BEST.tiles
        ]
    assert sizes[1] == sizes[512] == THEIRS
    assert sizes[65]._replace(naive=None) == THEIRS  # The winner at 64 loses there.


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
    done = tuned(Bench(last_naive=None))
    assert {row.plugin_us for row in done.shapes[0].lora[0].rows} == {None}
    assert NAIVE not in "".join(done.files().values())


def test_the_four_files_agree_on_the_height_for_every_layout():
    files = tuned(Bench(), ranks=(16, 64)).files()
    assert list(files)[1:] == FILES
    heights = [
        {
            (n, r): next(iter(by_width["2048"].values()))["block_m"]
            for n, by_rank in by_count.items()
            for r, by_width in by_rank.items()
        }
        for name in FILES
        for by_count in json.loads(files[name])["8"].values()
    ]
    assert len(heights) == 6
    assert all(each == heights[0] for each in heights)
    assert {rank for _, rank in heights[0]} == {"16", "64"}


def test_the_table_shows_what_the_variable_alone_costs(tuning, capsys):
    print_result(tuning)
    shown = capsys.readouterr().out
    assert "for --max-loras 8 --max-lora-rank 16 only" in shown
    assert shown.splitlines()[-1].split() == ["512", "100.0", "120.0", "100.0", "100.0", "1.000x"]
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


def warning(world, line, env=None, selector=None, **more):
    variables = [{"name": name} | value for name, value in (env or {}).items()]
    container = {"name": "s", "image": IMAGE, "args": [line], "env": variables} | more
    done = inject({"containers": [container], "nodeSelector": selector or {}}, "j", world.status)
    assert bool(done.files) != bool(done.warnings)
    return "".join(done.warnings)


def finished(**spec):
    world = World(**spec)
    world.succeed()
    return world


LORA = "--enable-lora --max-loras 8"
SECRET = {"valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}


@pytest.mark.parametrize(
    ("line", "env", "gets_files"),
    [
        (f"{LORA} -tp 2", None, True),
        ("--enable_lora --max_loras=8 --max-lora-rank '64' --tensor-parallel-size=2", None, True),
        (f"{LORA} --max-lora-rank 256 --max-expert-lora-rank 16 -tp 2", None, True),
        (f"{LORA} -tp $(TP)", {"TP": {"value": "2"}}, True),
        ("serve $ARGS", {"ARGS": {"value": f"{LORA} -tp 2"}}, True),
        ("-tp 2", None, True),
        (LORA, None, False),
        ("--enable-lora -tp 2", None, False),
        (f"{LORA} -tp 2 --max-lora-rank 32", None, False),
        (f"{LORA} -tp 2 --max-loras 4", None, False),
        (f"{LORA} -tp 2 --enable-expert-parallel", None, False),
        (f"{LORA} -tp 2 --fully-sharded-loras", None, False),
        (f"{LORA} -tp 2 --config more.yaml", None, False),
        (f"{LORA} -tp $TP", {"TP": SECRET}, False),
    ],
)
def test_a_pod_with_adapters_gets_only_files_that_were_timed_for_its_flags(line, env, gets_files):
    world = finished(lora={"maxLoras": 8, "ranks": [16, 64]}, parallelism=[{"tensor": 2}])
    assert ("not plainly those that the job tuned" in warning(world, line, env)) != gets_files


@pytest.mark.parametrize(
    ("line", "env", "why"),
    [
        ("--enable-lora", None, "Set spec.lora"),
        ('{"enable_lora": true}', None, "Set spec.lora"),
        ("", {"SM_VLLM_ENABLE_LORA": {"value": "true"}}, "Set spec.lora"),
        ("--config server.yaml", None, "add --no-enable-lora"),
        ("serve m ${EXTRA_ARGS}", None, "add --no-enable-lora"),
        ("", {"ENABLE_LORA": SECRET}, "add --no-enable-lora"),
        ("--config server.yaml --no-enable-lora", None, ""),
        ("serve $TARGET --config-format hf", {"ENABLE_LORA": {"value": "False"}}, ""),
    ],
)
def test_a_job_without_lora_gives_nothing_to_a_pod_that_may_have_adapters(line, env, why):
    said = warning(finished(), line, env, envFrom=[{"configMapRef": {"name": "mine"}}])
    assert (why in said, bool(said)) == (True, bool(why))


def test_a_pod_with_adapters_must_not_land_on_a_gpu_without_lora_files():
    nodes = {name: Node({PRODUCT: name}, NVIDIA) for name in ("H100", "H200")}
    devices = [{"name": name.lower(), "nodeSelector": {PRODUCT: name}} for name in nodes]
    world = finished(nodes=nodes, devices=devices[:1], lora={"maxLoras": 8})
    assert "may land on a GPU type" in warning(world, LORA)
    assert warning(world, LORA, selector={PRODUCT: "H100", "zone": "a"}) == ""
    world.edit(devices=devices)
    assert "may land on a GPU type" in warning(world, LORA)
    world.succeed(device=H200, winner=None)
    assert warning(world, LORA) == ""
    # Where nothing won, the files still stand in for vLLM's choice.
    served = set(world.served()[IMAGE])
    assert served > {name.replace(H100.replace(" ", "_"), "NVIDIA_H200") for name in FILES}
    assert not any(name.endswith("=NVIDIA_H200.json") for name in served)


def test_the_status_has_the_lora_gain_and_mounts_nothing_if_nothing_won():
    world = finished(lora={"maxLoras": 8})
    (lora,) = world.status.devices[0].lora
    assert lora.manifest() == {"maxLoras": 8, "rank": 16, "mean": 1.2, "withPlugin": 1.5}
    world.edit(retune="again")
    world.succeed(winner=None)
    assert (world.condition("Effective"), world.served()) == (("False", "NothingWon"), {IMAGE: {}})


def test_a_result_whose_files_would_be_huge_is_refused():
    world = World(lora={"ranks": [8, 16, 32, 64]})
    work = work_of({"spec": world.pod})
    whole = result(work.shapes, options=work.options).model_dump(mode="json")
    for each in whole["shapes"][0]["lora"]:
        each["steps"] = dict.fromkeys(range(1, 300), PLAIN_LORA)
    world.end(output=json.dumps(whole))
    assert "would not fit a ConfigMap" in world.status.message


def test_a_model_whose_experts_read_no_config_is_told_how_to_tune_its_adapters(tmp_path):
    config = QWEN | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(MoetuneError, match="add --quantization none"):
        plan(tmp_path, lora=True)
    assert plan(tmp_path, lora=True, quantization="none") == [SHAPE]
