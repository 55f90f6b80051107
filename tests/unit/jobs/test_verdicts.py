"""A job says one thing of its servers, and wants no restart for a gain that is not established."""

import json
from dataclasses import replace

import pytest

from moetune._records.server import unpack
from moetune_operator._jobs.report.effective import joined
from moetune_operator._runtime.settings import Settings
from tests.samples import (
    CUTLASS,
    EAGLE,
    H100_FILE,
    QWEN,
    against,
    server_log,
    verified,
    with_plugin,
)
from tests.unit.jobs.test_servers import MODELS, deployment, following
from tests.unit.jobs.test_setups import BACKEND, TRITON, admit, end, run
from tests.unit.records.test_stored_0_2 import cluster, objects

LOOKED = server_log(H100_FILE).replace("'moe_backend': 'triton', ", "")
STAYS = (
    "h100: The server stays as it is, with VLLM_CUTLASS. Its MoE layer would be 2.00x as fast "
    "with --moe-backend=triton and the tuned files, but "
)


def with_backend(tuned, **changes):
    parts = (s.model_copy(update={"backend": replace(CUTLASS, **changes)}) for s in tuned.shapes)
    return tuned.with_shapes(parts)


def test_a_refused_flag_is_neither_advised_nor_recommended():
    tuned = verified(against(2, 2, others={"cutlass": (2, 2)}), "triton", speedup=0.9)
    world = following("acme/moe", **BACKEND)
    stock = admit(world)[0]
    end(world, tuned)
    assert world.status.message == f"{STAYS}the whole engine was slower with it."
    assert world.status.devices[0].message == world.status.message
    state = run(world, stock)
    assert (state.state, "--moe-backend" in state.reason) == ("Ignored", False)
    assert (world.status.devices[0].recommended_flag, world.status.needs) == (None, None)
    assert world.status.message.count("--moe-backend") == 1


def test_a_flag_that_was_not_asked_for_comes_with_one_thing_to_do():
    world = end(following("acme/moe"), against(2, 2))
    cure = "Set it to true, and moetune verifies and adds the flag."
    assert world.status.message == f"{STAYS}apply.backend is false. {cure}"


def test_the_plugin_is_not_refused_twice_for_one_reason():
    tuned = verified(with_plugin(against(2, 2), "triton"), "triton", speedup=0.9)
    tuned = verified(tuned, "triton", speedup=0.9, plugin=True)
    apply = {"backend": True, "decodeKernel": True}
    world = end(
        following("acme/moe", settings=Settings(allow_decode_kernel=True), apply=apply), tuned
    )
    assert world.status.message.count("the whole engine was slower with it") == 1
    assert (world.status.gain, world.status.needs) == ("1.00x", None)


def test_a_message_drops_whole_sentences_that_it_has_no_room_for():
    assert joined("a" * 300, "b" * 300, "c.", "c.") == "a" * 300 + " c."
    assert joined("a" * 600) == "a" * 499 + "\N{HORIZONTAL ELLIPSIS}"


@pytest.mark.parametrize(
    ("backend", "line", "log", "is_stale"),
    [
        ({"reads_files": None}, "", None, False),
        ({"reads_files": None}, TRITON, None, True),
        ({"reads_files": None}, "", LOOKED, True),  # It looks for such a file.
        ({"reads_files": None, "reads_up_to": 32}, "", None, True),
        ({"reads_files": None, "reads_up_to": 4}, "", LOOKED, False),
        ({"reads_files": False}, "", None, False),
    ],
)
def test_a_pod_is_stale_only_for_files_that_it_is_known_to_gain_from(backend, line, log, is_stale):
    world = following("acme/moe")
    stock = admit(world, f"acme/moe {line}")[0]
    end(world, with_backend(against(1.25, 2), **backend))
    assert (run(world, stock, log).state == "Stale") == is_stale
    assert world.status.pods.without_current_files == is_stale


def test_files_gain_what_a_backend_hands_to_triton():
    world = end(
        following("acme/moe"), with_backend(against(1.21, 1), reads_files=None, reads_up_to=32)
    )
    assert (world.status.gain, world.status.needs) == ("1.10x", None)
    assert (admit(world)[2], world.condition("Effective")) == ([H100_FILE], ("True", "Faster"))


def test_the_run_whose_clocks_disagreed_proves_nothing_and_restarts_nothing():
    world = cluster()
    (device,) = world.status.devices
    assert {step.verdict for step in device.gain.steps} == {"within noise"}
    assert world.status.message.startswith(
        "nvidia-h100-80gb-hbm3: The server stays as it is, with VLLM_CUTLASS. Its MoE layer would "
        "be 1.29x as fast with --moe-backend=triton, the tuned files and the plugin, but the whole "
        "engine was not clearly faster with it."
    )
    world.status = world.status.model_copy(update={"rollout": None})
    world.servers = [pod for pod in objects("Pod") if pod["status"]["phase"] == "Running"]
    world.wait(seconds=10)
    assert (world.status.pods.without_current_files, world.status.rollout) == (0, None)


def test_flags_that_change_a_step_count_only_where_the_engine_is_verified():
    line = "acme/moe --kv-cache-dtype fp8 --enforce-eager"
    assert following(line).work == following("acme/moe").work
    world = following(line, **BACKEND)
    assert world.work.server.flags == (("--kv-cache-dtype=fp8", "--enforce-eager"),)
    end(world, verified(against(2, 2), "triton"))
    assert (admit(world, line)[1], admit(world, "acme/moe --enforce-eager")[1]) == ([TRITON], [])
    world.workload = deployment("acme/moe")
    world.settle()
    assert world.is_tuning


@pytest.mark.parametrize(("draft", "files"), [("acme/draft", 2), ("/on/no/volume", 1)])
def test_a_draft_models_config_reaches_the_gpu_if_it_can_be_read(monkeypatch, draft, files):
    monkeypatch.setitem(MODELS, "acme/draft", EAGLE)
    config = json.dumps({"method": "eagle3", "model": draft, "num_speculative_tokens": 2})
    world = following(f"acme/moe -sc '{config}'")
    world.read_models(MODELS)
    assert f"--speculative-config.model={draft}" in world.work.server.flags[0]
    assert list(unpack(world.work.server.packed_files).values()) == [QWEN, EAGLE][:files]
