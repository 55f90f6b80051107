import json
from dataclasses import asdict

import pytest

from benchmarks.search_quality import ReplayBenchmarker
from hack.paths import RECORDINGS
from moetune import plan
from moetune._formats.vllm import ENGINE
from moetune._records.options import Options
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import tune_shape
from tests.samples import FAST, H100, QWEN, QWEN_FP8, result, write_json

QUANTIZED = ("fp8_per_channel", "int8_w8a8", "int8_w8a16", "int4_w4a16")


def case(shape, device, folder, **more):
    folder.mkdir(exist_ok=True)
    tag = None if shape.dtype in ("bfloat16", "int8_w8a8") else shape.dtype
    return {"shape": asdict(shape), "tag": tag, "device": device, "folder": str(folder)} | more


@pytest.mark.parametrize("version", ENGINE.tested_versions)
def test_vllm_finds_and_parses_what_a_tuning_writes(in_vllm, tmp_path, version):
    cases, parts = [], []
    for path in sorted(RECORDINGS.glob("*.gz")):
        recording = read_recording(path)
        parts.append(
            tune_shape(ReplayBenchmarker(recording), recording.shape, Options(), SearchHooks())
        )
        device = recording.environment.device_name
        result(device=device).model_copy(update={"shapes": (parts[-1],)}).write(tmp_path)
        cases.append(case(recording.shape, device, tmp_path))
    answers, log = in_vllm("load_files.py", json.dumps(cases), version=version)
    for part, answer in zip(parts, answers, strict=True):
        assert f"Using configuration from {tmp_path / part.file} for MoE layer" in log
        assert [answer["with"][str(row.tokens)] for row in part.rows] == [
            r.after for r in part.rows
        ]
        assert answer["with"] != answer["without"]


def test_a_file_changes_vllms_choice_where_something_won_and_nowhere_else(in_vllm, tmp_path):
    winner = FAST._replace(stages=7)
    ways = [
        (QWEN, {}, H100, "heuristic"),
        (QWEN, {}, "NVIDIA H200 NVL", "bundled file"),
        (QWEN_FP8, {}, "NVIDIA H200", "bundled file"),
        (QWEN_FP8, {"tp": 4}, H100, "heuristic"),
        (QWEN_FP8, {"tp": 8}, "NVIDIA GH200 480GB", "heuristic"),
        *((QWEN, {"quantization": kind}, H100, "heuristic") for kind in QUANTIZED),
        (QWEN, {"tp": 8, "ep": True}, "Odd  GPU/2", "heuristic"),
    ]
    cases = []
    for index, (config, how, device, _) in enumerate(ways):
        (shape,) = plan(write_json(tmp_path / "config.json", config), **how)
        cases.append(case(shape, device, tmp_path / str(index), winner=winner))
    answers, _ = in_vllm("load_files.py", json.dumps(cases))
    for way, answer in zip(ways, answers, strict=True):
        won = {str(tokens): winner.settings() for tokens in range(49, 81)}
        assert answer["with"] == answer["without"] | won
        assert answer["source"] == way[-1]
        (ours, theirs, heuristic), (changed, *_) = answer["audited"]
        assert ours == theirs != changed
        assert theirs == heuristic or way[-1] == "bundled file"
    assert len({str(config) for config in answers[1]["audited"][0]}) == 2
