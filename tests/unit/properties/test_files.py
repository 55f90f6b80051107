"""Any file of a user gives a value or a clear error, in bounded memory."""

import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moetune import Result, plan
from moetune._cli.expert_counts import read_expert_counts
from moetune._cli.option_files import read_candidate, read_engine_args, read_search_space
from moetune._export.run import export
from moetune._export.sources import find_results
from moetune._export.targets import Target
from moetune._output.console import print_result
from moetune._output.html import render_report
from moetune._records.options import Lora, Options
from moetune._tuning.checkpoint import Checkpoint, CheckpointFile
from moetune._tuning.replay import read_recording
from tests.fuzzing import mutations, seeded, value_or_clear_error
from tests.samples import FAST, H100_RECORDING, QWEN, QWEN_FP8, result
from tests.world import World

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
SCHEMES = [
    {
        "quant_method": "compressed-tensors",
        "config_groups": {"a": {"weights": INT4}},
        "ignore": ["a"],
    },
    {"quant_method": "gptq", "bits": 4, "group_size": 128},
    {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "FP8"}}},
    {
        "quant_method": "quark",
        "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}, "input_tensors": {"a": 1}},
    },
]
CONFIGS = [
    {"text_config": QWEN_FP8 | {"n_shared_experts": 1, "swiglu_limit": 7}},
    QWEN | {"block_configs": [{"block_type": "moe", "moe_intermediate_size": [768]}]},
    *(QWEN | {"quantization_config": scheme} for scheme in SCHEMES),
]
RESULTS = [
    result(options=options).model_dump(mode="json")
    for options in (
        Options(candidate={8: FAST.settings()}, tokens=[8]),
        Options(lora=Lora(max_loras=[8], ranks=[16]), compare_backends=True),
        Options(engine="sglang"),
    )
]


def recording():
    whole = json.loads(gzip.decompress(H100_RECORDING.read_bytes()))
    return whole | {"rows": [row for row in whole["rows"] if row["config"] in whole["default"]]}


def saved_config_maps():
    world = World()
    world.succeed()
    return {"kind": "List", "items": list(world.config_maps.values())}


def use_result(path):
    """Do all that the commands do with a result."""
    found = Result.read(path)
    print_result(found)
    render_report(found).encode()
    for target in (Target.MODEL, Target.KERNELS, Target(found.options.engine)):
        export([found], target, path.parent, force=True)


def read_checkpoint(path):
    path.replace(path.with_name("checkpoint.json"))
    Checkpoint.read(CheckpointFile(path.parent)).timings("key", (8,)).ranking(8)


READERS = {
    "config": (lambda path: [plan(path, tp=4), plan(path, tp=8, engine="sglang")], CONFIGS),
    "search space": (read_search_space, [[FAST.settings()], {"values": {"num_warps": [4, 8]}}]),
    "candidate": (read_candidate, [{"triton_version": "3", "8": FAST.settings()}]),
    "expert counts": (read_expert_counts, [[1, 2], {"logical_count": [[0, 0], [1.5, 2]]}]),
    "engine arguments": (read_engine_args, [{"max-model-len": 1}]),
    "recording": (read_recording, [recording()]),
    "result": (use_result, RESULTS),
    "saved ConfigMaps": (lambda path: find_results(str(path)), [saved_config_maps()]),
    "checkpoint": (read_checkpoint, [{"fingerprint": "key", "times": [[[*FAST], {"8": 1.5}]]}]),
}
YAML_WORDS = st.sampled_from(
    [*"[]{}:,-?|'\"\n \t", "&a ", "*a", "<<: ", "a", "1", "0o7", "1e999", "2001-13-01", "---", "\0"]
    + [f"!!{tag} " for tag in ("bool", "int", "float", "set", "binary", "timestamp", "omap", "map")]
)


@pytest.mark.parametrize("kind", READERS)
@seeded
@given(data=st.data())
def test_a_changed_file(tmp_path_factory, kind, data):
    read, samples = READERS[kind]
    path = tmp_path_factory.mktemp("file") / "input.json"
    path.write_text(json.dumps(data.draw(mutations(*samples))))
    with value_or_clear_error():
        read(path)


@pytest.mark.parametrize("kind", READERS)
def test_the_samples_themselves_are_valid(tmp_path, kind):
    read, samples = READERS[kind]
    for sample in samples[:2]:
        (tmp_path / "input.json").write_text(json.dumps(sample))
        assert read(tmp_path / "input.json") or kind in ("result", "checkpoint")


@seeded
@given(
    st.binary(max_size=40) | st.lists(YAML_WORDS, max_size=12).map(lambda w: "".join(w).encode())
)
def test_any_bytes(tmp_path_factory, content):
    path = tmp_path_factory.mktemp("file") / "input"
    for read, _ in READERS.values():
        path.write_bytes(content)
        with value_or_clear_error():
            read(path)


@seeded
@given(st.integers(0, 160), st.binary(max_size=6))
def test_a_damaged_numpy_file(tmp_path_factory, at, patch):
    np.save(whole := io.BytesIO(), np.ones((2, 2)))
    path = tmp_path_factory.mktemp("file") / "counts.npy"
    path.write_bytes(whole.getvalue()[:at] + patch + whole.getvalue()[at + len(patch) :])
    with value_or_clear_error():
        read_expert_counts(path)
