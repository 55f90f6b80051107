"""What a job's pods are given: files that gain enough, and a backend's flag that is proven."""

import re
import shlex

import pytest

from moetune._records.metrics_page import steps_in
from moetune_operator._injection.inject import inject, inject_first
from moetune_operator._injection.pod_facts import PodFacts
from moetune_operator._kube.nodes import Node
from moetune_operator._kube.workloads import group_of
from tests.samples import (
    H100,
    H100_FILE,
    H200,
    IMAGE,
    against,
    metrics_page,
    server_log,
    verified,
    work_of,
)
from tests.tenant import serving_pod
from tests.unit.jobs.test_servers import MODELS, following
from tests.world import NVIDIA, PRODUCT, World

TRITON, GEMM = "--moe-backend=triton", "--moe-backend=deep_gemm"
BACKEND = {"apply": {"backend": True}}


def end(world, tuned, device=None):
    """End a tuning with this result."""
    for name, body in world.jobs.items():
        if "status" not in body and (device is None or f"-{device}-" in name):
            options = {"options": work_of(body["spec"]["template"]).options}
            world.reports[name]["data"]["output"] = tuned.model_copy(
                update=options
            ).model_dump_json()
            body["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    world.settle()
    return world


def admit(world, line="acme/moe", labels=None, **spec):
    """Return the pod as the webhook leaves it, the flags that it got, and its files."""
    own = ["vllm", "serve", *shlex.split(line)]
    pod = serving_pod(command=own)
    pod["spec"] |= spec
    for _ in range(2):  # The API server may call the webhook again.
        jobs, group = [("qwen3", world.status)], group_of(labels or {})
        inject_first(pod["spec"], PodFacts.of(pod["spec"]), jobs, group).apply_to(pod)
    files = [
        item["path"]
        for volume in pod["spec"].get("volumes", ())
        for item in volume.get("configMap", {}).get("items", ())
    ]
    return pod, pod["spec"]["containers"][0]["command"][len(own) :], files


def run(world, pod, log=None):
    pod["metadata"] |= {"creationTimestamp": "2026-01-01T00:00:00Z"}
    pod["spec"]["nodeName"] = "a"
    world.servers, world.logs = [pod], {"server": log} if log else {}
    world.settle()
    world.read_models(MODELS)
    return world.status.servers[0]


def test_without_leave_the_status_has_the_flag_and_an_ignored_file_is_not_mounted():
    world = end(following("acme/moe"), against(2, 0.8))
    gain = world.status.devices[0].gain
    assert (world.status.gain, world.status.needs, world.status.speedup) == (
        "1.26x",
        TRITON,
        "1.25x",
    )
    assert (gain.over, gain.needs, gain.not_applied) == (
        "VLLM_CUTLASS",
        (TRITON,),
        "apply.backend is false",
    )
    assert "slower at 4096 tokens" in gain.note
    pod, flags, files = admit(world)
    assert (flags, files) == ([], [])
    assert (run(world, pod).state, world.status.pods.without_current_files) == ("Ignored", 0)
    assert admit(world, f"acme/moe {TRITON}")[1:] == ([], [H100_FILE])


def test_a_proven_backend_is_added_with_its_files_and_changes_no_tuning():
    world = following("acme/moe", **BACKEND)
    assert (world.work.options.verify, world.work.options.compare_backends) == (True, True)
    stock, _, _ = admit(world)
    end(world, verified(against(2, 2), "triton"))
    gain = world.status.devices[0].gain
    assert (gain.layer, gain.step, gain.not_applied, len(gain.steps)) == ("2.00x", "1.20x", None, 2)
    assert run(world, stock).state == "Stale"
    pod, flags, files = admit(world)
    assert (flags, files) == ([TRITON], [H100_FILE])
    log = server_log(H100_FILE).replace(
        "non-default args: {", "non-default args: {'moe_backend': 'triton', "
    )
    log = re.sub(r"from \S+/E=", "from /etc/moetune/vllm/E=", log)
    pod["metadata"] |= {"labels": {"moetune.dev/job": "qwen3", "pod-template-hash": "1"}}
    pod["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": "server-1"}]
    assert (run(world, pod, log).state, world.is_tuning) == ("Confirmed", False)
    assert world.condition("Effective") == ("True", "Faster")
    # A patched template would keep the flag through an upgrade.
    assert TRITON not in str(inject(stock["spec"], "qwen3", world.status).spec)


@pytest.mark.parametrize(
    ("proof", "why"),
    [
        (None, "was not tried"),
        ({"speedup": 0.9}, "was slower"),
        ({"speedup": 1}, "not clearly faster"),
        ({"output_error": 0.9}, "other outputs"),
        ({"output_error": None}, "could not be compared"),
        ({"steps": [], "problem": "vLLM did not start."}, "vLLM did not start"),
        ({"scope": {"replaced_all_to_all": True}}, "all-to-all"),
    ],
)
def test_a_backend_that_is_not_proven_is_not_added(proof, why):
    tuned = against(2, 2)
    world = end(
        following("acme/moe", **BACKEND), verified(tuned, "triton", **proof) if proof else tuned
    )
    is_refuted = why in ("was slower", "other outputs")
    shown = (None, "1.00x") if is_refuted else (TRITON, "2.00x")
    assert (admit(world)[1:], (world.status.needs, world.status.gain)) == (([], []), shown)
    assert why in world.status.devices[0].gain.not_applied
    assert why in world.status.message


@pytest.mark.parametrize(
    ("line", "labels"),
    [
        ("acme/moe --moe-backend=auto", {}),
        ("acme/moe-chat", {}),
        ("acme/moe --dtype=float16", {}),
        ("acme/moe", {"leaderworkerset.sigs.k8s.io/name": "group"}),
    ],
)
def test_only_the_server_that_was_verified_gets_the_flag(line, labels):
    world = end(following("acme/moe", **BACKEND), verified(against(2, 2), "triton"))
    assert admit(world, line, labels)[1] == []


def test_the_flag_must_be_proven_on_every_gpu_type_that_the_pod_can_land_on():
    nodes = {
        "a": Node({PRODUCT: "H100", "pool": "x"}, NVIDIA),
        "b": Node({PRODUCT: "H200", "pool": "y"}, NVIDIA),
    }
    world = following("acme/moe", nodes, **BACKEND)
    end(world, verified(against(2, 2, device=H100), "triton"), "h100")
    end(world, verified(against(2, 2, device=H200), "triton", speedup=0.9), "h200")
    anywhere, flags, _ = admit(world)
    assert (flags, admit(world, nodeSelector={PRODUCT: "H100"})[1]) == ([], [TRITON])
    assert "a GPU type where that backend is not proven" in run(world, anywhere).reason
    # By other labels, once the controller has held such a pod against the nodes.
    for pool, expected in (("x", [TRITON]), ("y", [])):
        run(world, admit(world, nodeSelector={"pool": pool})[0])
        assert admit(world, nodeSelector={"pool": pool})[1] == expected


def test_traffic_chooses_the_backend_without_a_new_tuning():
    tuned = verified(verified(against(others={"deep_gemm": (3, 0.5)}), None), "deep_gemm")
    world = end(following("acme/moe", **BACKEND), tuned)
    assert admit(world)[1:] == ([], [H100_FILE])
    world.edit(tuning={"traffic": "prefill"})
    world.read_models(MODELS)
    pod, flags, files = admit(world)
    assert (flags, files, world.status.gain, world.is_tuning) == ([GEMM], [], "2.50x", False)
    assert run(world, pod).reason == "It was given the backend deep_gemm."


def test_observed_traffic_falls_back_with_a_note_and_ignores_small_changes():
    world = end(World(tuning={"traffic": "observed"}), against(2, 0.5))
    for reading, gain, note in (
        (
            "no pod is ready",
            "1.00x",
            "Mixed traffic stands in for the servers' own: no pod is ready.",
        ),
        (steps_in(metrics_page({4: 1000})), "2.00x", None),
        (steps_in(metrics_page({4: 1000, 30: 10})), "2.00x", None),
        ("no pod is ready", "2.00x", None),
    ):
        before, world.traffic = world.status, reading
        world.settle()
        assert (world.status.gain, world.status.traffic.note) == (gain, note)
    assert world.status == before
    assert [each.tokens for each in before.traffic.steps if each.share] == [4]
    world.traffic = steps_in(metrics_page({4: 10, 4000: 1000}))
    world.settle()
    assert (world.status.gain, world.status.needs) == ("1.00x", None)


@pytest.mark.parametrize(("least", "files"), [("25%", [H100_FILE]), ("25.5%", [])])
def test_nothing_is_mounted_for_less_than_the_least_gain(least, files):
    world = end(following("acme/moe", apply={"minGain": least}), against())
    pod, _, mounted = admit(world)
    assert (mounted, list(world.served()[IMAGE])) == (files, files)
    if not files:
        assert world.condition("Effective") == ("False", "NotApplied")
        state = run(world, pod)
        assert (state.state, "25.0% is under apply.minGain" in state.reason) == ("Stock", True)


@pytest.mark.parametrize("proof", [{"speedup": 0.9}, {"output_error": 2}])
def test_files_that_harm_the_whole_engine_are_not_mounted(proof):
    world = end(following("acme/moe", tuning={"verify": True}), verified(against(), None, **proof))
    assert admit(world)[2] == []
    assert "the whole engine" in world.status.devices[0].gain.not_applied


def test_a_servers_limit_and_a_jobs_own_fields_reach_the_gpu():
    world = following("acme/moe -dp 2 --max-num-batched-tokens 512 --port 1")
    assert (world.work.server.token_limit, world.work.server.flags) == (
        1024,
        (("--data-parallel-size=2",),),
    )
    world = World(model={"name": "acme/moe"}, parallelism=[{"tensor": 2}], tuning={"verify": True})
    world.read_models(MODELS)
    assert world.work.server.flags == (("--tensor-parallel-size=2",),)
