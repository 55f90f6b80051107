"""SGLang's shapes, its two files on a bench whose truth is known, and how pods get them."""

import json

import pytest

from moetune import MoetuneError, Result, plan
from moetune._kernel import benchmark as _bench
from moetune._kernel.benchmark import Timing
from moetune._kernel.config import DOWN_OFF, Config, Schedule
from moetune._kernel.setup import DownFile, Setup
from moetune._records.options import Options, SearchSpace
from moetune._tuning.shape import Watch, tune_shape
from moetune_operator._injection.inject import inject
from tests.samples import (
    BLOCK_FP8,
    FAST,
    H100_FILE,
    QWEN,
    QWEN_FP8,
    SGLANG,
    SHAPE,
    SLOW,
    environment,
    result,
    write_json,
)
from tests.unit.world import World

TMA, OFF = (("USE_TMA", True),), Config.from_settings(DOWN_OFF)
MAIN = f"configs/triton_3_6_0/{H100_FILE}"
DOWN = MAIN.replace(".json", "_down.json")
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "quantization_config": BLOCK_FP8,
}
NEXT = QWEN | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 768}
GROUP = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
KEEPS_SHARED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"a": GROUP | {"input_activations": {"num_bits": 8}}},
    "ignore": ["re:.*shared_experts.*"],
}


@pytest.mark.parametrize(
    ("config", "how", "experts", "top_k"),
    [
        (DEEPSEEK, {"tp": 8}, 257, 9),
        (DEEPSEEK, {"tp": 8, "ep": True}, 32, 8),
        (DEEPSEEK, {"fuse_shared_experts": False}, 256, 8),
        (DEEPSEEK, {"engine": "vllm"}, 256, 8),
        (DEEPSEEK | {"n_routed_experts": 384}, {}, 384, 8),
        (DEEPSEEK | {"n_routed_experts": 384}, {"fuse_shared_experts": True}, 385, 9),
        (DEEPSEEK | {"quantization_config": KEEPS_SHARED}, {}, 256, 8),
        (
            DEEPSEEK | {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"},
            {},
            257,
            9,
        ),
        (NEXT, {"tp": 2, "ep": True}, 65, 9),
        (NEXT | {"shared_expert_intermediate_size": 512}, {}, 128, 8),
        (NEXT | {"model_type": "qwen3_5_moe"}, {}, 128, 8),
    ],
)
def test_shared_experts_are_fused_where_sglang_does_it(tmp_path, config, how, experts, top_k):
    (shape,) = plan(write_json(tmp_path / "config.json", config), **{"engine": "sglang"} | how)
    assert (shape.experts, shape.top_k) == (experts, top_k)
    assert shape.routed_experts == config.get("n_routed_experts", 128)


def test_the_command_prints_sglangs_name(moetune, tmp_path):
    model = write_json(tmp_path / "config.json", DEEPSEEK)
    args = ("--engine", "SGLang", "--tp", 8, "--device-name", "NVIDIA H200 NVL", "--json")
    (shape,) = json.loads(moetune("plan", model, *args).stdout)["shapes"]
    assert shape["file"] == (
        "E=257,N=256,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128, 128].json"
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--tp", "3", "--ep"], "as SGLang needs"),
        (["--dp", "2"], "Give its --tp-size alone"),
        (["--max-loras", "8"], "Tuning LoRA is for vLLM"),
        (["--fuse-shared-experts", "--engine", "vllm"], "Only SGLang fuses"),
    ],
)
def test_what_sglang_cannot_do_is_refused(moetune, tmp_path, args, message):
    model = write_json(tmp_path / "config.json", QWEN_FP8)
    done = moetune("tune", model, "--out", "out", "--engine", "sglang", *args)
    assert (done.returncode, message in done.stderr) == (2, True)


class Bench(_bench.Bench):
    environment = environment(engine="sglang")

    def __init__(self, up, down, bundled=OFF):
        self.best, self.timed = (up, down), set()
        self.bundled = Schedule.of([(1, bundled)])

    def load(self, load):
        how = {"off": OFF, "apart": True, "toggles": (TMA,)}
        self.file = DownFile(baseline=self.bundled, tokens=load.tokens, **how)
        how = {"down": self.file, "optional_keys": (TMA,), "max_block_k": 128}
        return Setup(baseline=Schedule.of([(1, SLOW)]), baseline_source="heuristic", **how)

    def run(self, heats):
        self.timed |= {config for heat in heats for config in heat.configs}
        return [
            {c: Timing(((self.us(c, h.tokens),) * h.rounds,)) for c in h.configs} for h in heats
        ]

    def us(self, config, tokens):
        served = config.with_down(None), self.file.served(config, tokens)
        assert served[0].block_m == served[1].block_m
        return 100 + sum(
            4
            * sum(
                abs(a.bit_length() - b.bit_length()) for a, b in zip(c[:6], best[:6], strict=True)
            )
            + 5 * (c.extra != best.extra)
            for c, best in zip(served, self.best, strict=True)
        )


def tuned(bench, **more):
    options = Options(tokens=(64,), engine="sglang", **more)
    part = tune_shape(bench, SHAPE, options, Watch())
    whole = result(options=options).model_copy(update={"shapes": (part,)})
    return Result.model_validate_json(whole.model_dump_json())


def at(tuning, tokens):
    """What each file gives."""
    tables = map(json.loads, tuning.files().values())
    configs = [{int(n): Config.from_settings(c) for n, c in table.items()} for table in tables]
    return [Schedule.nearest(each).at(tokens) for each in configs]


@pytest.mark.parametrize("extras", [((), TMA), (TMA, ())], ids=["down-tma", "up-tma"])
def test_each_projection_gets_its_own_config(extras):
    up = Config(16, 64, 128, 1, 4, 3, extras[0])
    down = Config(16, 128, 64, 1, 4, 3, extras[1])
    tuning = tuned(Bench(up, down))
    assert list(tuning.files()) == [MAIN, DOWN]
    assert tuning.shapes[0].rows[0].after_us == 100
    assert [c._replace(stages=3) for c in at(tuning, 64)] == [up, down]
    assert at(tuning, 8) == [SLOW, SLOW]


def test_the_down_file_is_left_out_where_the_up_config_serves_as_well(tmp_path):
    tuned(Bench(FAST, FAST._replace(block_n=64))).write(tmp_path)
    older = (tmp_path / DOWN).parent.rename(tmp_path / "configs" / "triton_3_5_0")
    tuning = tuned(Bench(FAST, FAST))
    tuning.write(tmp_path)
    assert list(tuning.files()) == [MAIN]
    # SGLang would fall back to it.
    assert sorted(path.suffix for path in older.iterdir()) == [".json", ".old"]


def test_a_bundled_down_file_is_always_replaced_since_it_would_pair_with_ours():
    bundled = Config(64, 32, 32, 8, 4, 3, TMA)
    tuning = tuned(Bench(FAST, FAST, bundled))
    assert tuning.shapes[0].rows[0].after_us == 100
    assert at(tuning, 8) == [SLOW, bundled._replace(block_m=16)]


def test_a_depth_that_would_give_wrong_numbers_is_never_tried():
    bench, deep = Bench(FAST, FAST), FAST._replace(block_k=256).settings()
    tuned(bench, search_space=SearchSpace(configs=[deep, FAST.settings()]), candidate={1: deep})
    assert max(config.block_k for config in bench.timed) == 128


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


SERVER = {
    "name": "server",
    "image": SGLANG["image"],
    "env": [{"name": "PYTHONPATH", "value": "/src"}],
    "volumeMounts": [{"name": "src", "mountPath": "/src"}],
    "resources": {"limits": {"memory": "9Gi", "nvidia.com/gpu": 1}, "claims": [{"name": "a"}]},
}
POD = {"containers": [SERVER], "initContainers": [{"name": "first"}], "volumes": [{"name": "src"}]}


def test_a_pod_gets_the_merged_folder_and_nothing_before_there_are_files():
    world = World(engine=SGLANG)
    assert inject(POD, "qwen3", world.status).spec == POD
    world.succeed()
    assert list(world.served()[SGLANG["image"]]) == [MAIN]
    assert world.status.devices[0].versions["sglang"] == "0.35.0"
    done = inject(POD, "qwen3", world.status)
    (server,), (_, merger) = done.spec["containers"], done.spec["initContainers"]
    assert server["env"][1:] == [{"name": "SGLANG_MOE_CONFIG_DIR", "value": "/etc/moetune/sglang"}]
    assert server["volumeMounts"][-1]["name"] == merger["volumeMounts"][-1]["name"]
    assert (merger["env"], merger["volumeMounts"][:1]) == (SERVER["env"], SERVER["volumeMounts"])
    assert merger["resources"] == {"limits": {"memory": "9Gi"}}
    assert inject(done.spec, "qwen3", world.status) == done
    assert inject(done.spec, "qwen3", None).spec == POD


def test_a_pod_with_adapters_gets_nothing():
    world = World(engine=SGLANG)
    world.succeed()
    pod = {"containers": [SERVER | {"args": ["--lora-paths", "a=/b"]}]}
    assert inject(pod, "qwen3", world.status).spec == pod


def test_a_corrected_engine_does_not_keep_the_others_files():
    world = World(engine={"image": SGLANG["image"]})
    world.succeed()
    world.edit(engine=SGLANG)
    world.succeed()
    assert list(world.served()[SGLANG["image"]]) == [MAIN]
    assert list(world.config_maps["qwen3-moetune.env"]["data"]) == ["SGLANG_MOE_CONFIG_DIR"]
