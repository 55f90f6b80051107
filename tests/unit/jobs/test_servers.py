"""A job that takes its work from a server, and the state of each of its pods."""

import copy
import json
import shlex
from dataclasses import replace

import pytest

from moetune._kernel.setup import Backend
from moetune._records.server import unpack
from moetune_operator._injection.inject import inject
from moetune_operator._injection.pod_facts import PodFacts
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node, Taint
from moetune_operator._runtime.settings import Settings
from moetune_operator._servers.log_facts import LogFacts
from tests.samples import DENSE, FAST, H100_FILE, IMAGE, QWEN, QWEN_FP8, SHAPE, server_log
from tests.tenant import serving_pod, workload
from tests.world import NVIDIA, PRODUCT, World

MODELS = {
    "acme/moe": QWEN,
    "acme/moe-chat": QWEN,
    "acme/moe-fp8": QWEN_FP8,
    "acme/wide": QWEN | {"hidden_size": 4096},
    "acme/large": QWEN | {"hidden_size": 4096, "moe_intermediate_size": 1536},
    "acme/dense": DENSE,
    "acme/fp4": QWEN | {"quantization_config": {"quant_method": "mxfp4"}},
    "acme/novel": {"model_type": "novel", "hidden_size": 2048, "num_experts": 8},
}
ALONE = {"model": None, "engine": None}
FOLLOWS = ALONE | {"workloadRef": {"kind": "Deployment", "name": "server"}}


def deployment(line, env=(), **pod):
    body = workload(**pod)
    command = {"command": ["vllm", "serve", *shlex.split(line)], "env": list(env)}
    body["spec"]["template"]["spec"]["containers"][0] |= command
    return body


def following(line, nodes=None, pod=(), env=(), **spec):
    world = World(nodes=nodes, workload=deployment(line, env, **dict(pod)), **FOLLOWS | spec)
    world.read_models(MODELS)
    return world


def start(world, line, name="a", log=None, **container):
    """Admit a pod as the webhook would, and run it. Return the webhook's warnings."""
    pod = serving_pod(**{"command": ["vllm", "serve", *shlex.split(line)]} | container)
    pod["metadata"] |= {"name": name, "creationTimestamp": f"2026-01-0{len(world.servers) + 1}"}
    injection = inject(pod["spec"], "qwen3", world.status)
    injection.apply_to(pod)
    pod["spec"]["nodeName"] = "a"
    world.servers.append(pod)
    world.logs |= {name: log} if log else {}
    world.settle()
    world.read_models(MODELS)
    return "".join(injection.warnings)


def test_a_reference_alone_gives_the_model_flags_variables_and_pull_secrets():
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "t"}}}
    env = [token, {"name": "VLLM_USE_DEEP_GEMM", "value": "0"}, {"name": "KEY", "value": "hunter2"}]
    line = "acme/moe -tp 2 -q fp8 --moe-backend triton --enable-lora --api-key hunter2"
    world = World(workload=deployment(line, env, imagePullSecrets=[{"name": "key"}]), **FOLLOWS)
    variables = {each["name"]: each for each in world.pod["containers"][0]["env"]}
    assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "hub"

    world.read_models(MODELS)
    work, (tuner,) = world.work, world.pod["containers"]
    assert work.shapes == (replace(SHAPE, intermediate=384, ranks=2, dtype="fp8_w8a8"),)
    assert (work.options.moe_backend, work.options.lora.ranks) == ("triton", (16,))
    assert unpack(work.server.packed_files) == {"config.json": QWEN}
    assert "--tensor-parallel-size=2" in work.server.flags[0]
    assert {"name": "VLLM_USE_DEEP_GEMM", "value": "0"} in tuner["env"]
    assert (tuner["image"], world.pod["imagePullSecrets"]) == (IMAGE, [{"name": "key"}])
    assert "HF_TOKEN" not in json.dumps(world.pod)
    assert "hunter2" not in json.dumps([world.jobs, world.status.manifest()])


def test_it_follows_a_change_that_bears_on_the_layer_and_no_other():
    world = following("acme/moe -tp 2")
    world.succeed()
    world.workload = deployment("acme/moe --port 9 --tensor_parallel_size=2 -dp 1")
    world.settle()
    assert (world.is_tuning, world.condition("Ready")) == (False, ("True", "Tuned"))
    world.workload = deployment("acme/moe -tp 4")
    world.settle()
    world.read_models(MODELS)
    assert [shape.intermediate for shape in world.work.shapes] == [192]


def test_equal_servers_share_one_run_across_namespaces():
    def request(line):
        settings = Settings(trusted_images=[IMAGE])
        world = World(settings, workload=deployment(line), **FOLLOWS)
        world.read_models(MODELS)
        return world.job["metadata"]["name"].rpartition("-")[0]

    assert request("acme/moe -tp 2").startswith("shared-")
    assert request("acme/moe -tp 2") == request("acme/moe-chat --port 9 --tensor-parallel-size=2")
    assert request("acme/moe -tp 2") != request("acme/moe -dp 2")


def test_a_field_that_is_set_wins():
    world = following("acme/moe -tp 2", parallelism=[{"tensor": 4}, {"tensor": 8, "expert": True}])
    assert [(shape.experts, shape.intermediate) for shape in world.work.shapes] == [
        (128, 192),
        (16, 768),
    ]
    assert world.work.server.flags[1] == ("--tensor-parallel-size=8", "--enable-expert-parallel")


def test_arguments_in_the_job_stand_in_for_a_server():
    world = World(model=None, engine={"image": IMAGE, "args": ["acme/moe", "-tp", "4"]})
    world.read_models(MODELS)
    assert [shape.intermediate for shape in world.work.shapes] == [192]


def test_only_gpu_types_that_its_pods_can_land_on_are_tuned():
    nodes = {name: Node({PRODUCT: name, "size": "small"}, NVIDIA) for name in ("L4", "L40S")}
    team = Taint("team", "ml", "NoSchedule")
    nodes["H200"] = Node({PRODUCT: "H200"}, NVIDIA, (team,))
    nodes["H100"] = Node({PRODUCT: "H100"}, NVIDIA, (team._replace(value="other"),))
    large = [{"matchExpressions": [{"key": "size", "operator": "NotIn", "values": ["small"]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": large}}
    pod = {"affinity": {"nodeAffinity": required}, "tolerations": [team._asdict()]}
    world = following("acme/moe", nodes, pod)
    assert (world.pod["nodeSelector"], world.pod["tolerations"]) == (
        {PRODUCT: "H200"},
        [team._asdict()],
    )
    world.succeed()
    assert world.condition("Ready") == ("True", "Tuned")


def test_a_pool_that_is_scaled_to_zero_is_known_by_the_servers_selector():
    world = following("acme/moe", pod={"nodeSelector": {PRODUCT: "B200"}})
    assert world.pod["nodeSelector"] == {PRODUCT: "B200"}


@pytest.mark.parametrize(
    ("line", "reason", "why"),
    [
        ("acme/moe -tp $(N)", "ServerUnknown", "--tensor-parallel-size cannot be told. Give its"),
        ("/mnt/models", "ServerUnknown", "is at /mnt/models, which is on no claim"),
        ("acme/dense", "PlanFailed", "is a dense model"),
    ],
)
def test_what_cannot_be_tuned_takes_no_gpu(line, reason, why):
    world = following(line)
    assert (world.condition("Ready"), world.is_tuning) == (("False", reason), False)
    assert why in world.status.message


def test_the_engines_shapes_are_taken_only_from_a_pod_that_was_to_ask_it():
    world = following("acme/novel")
    assert (world.work.shapes, "does not give" in world.work.server.plan_error) == ((), True)
    world.succeed([SHAPE])
    assert (world.status.devices[0].shapes_from, list(world.served()[IMAGE])) == (
        "engine",
        [H100_FILE],
    )
    start(world, "acme/novel")
    assert world.status.servers[0].state == "Mounted"

    typed = World()
    typed.succeed([replace(SHAPE, intermediate=64)])
    assert typed.condition("Ready") == ("False", "ResultRefused")


def test_a_selector_alone_tunes_each_layout_of_its_pods_and_outlasts_them():
    world = World(**ALONE, podSelector={})
    assert world.status.message == "No pod with a GPU matches podSelector."
    for name, line in enumerate(["acme/moe -tp 2", "acme/moe -tp 4", "acme/dense"]):
        start(world, line, str(name))
    assert [shape.intermediate for shape in world.work.shapes] == [384, 192]
    world.succeed()
    for rest in (world.servers[:1], []):
        world.servers = rest
        world.settle()
        assert (world.is_tuning, world.condition("Ready")[0]) == (False, "True")
    assert len(world.served()[IMAGE]) == 2


def test_the_log_tells_what_the_workload_does_not():
    world = World(workload=workload(), **FOLLOWS)
    assert world.condition("Ready") == ("False", "ServerUnknown")
    pod = copy.deepcopy(world.workload["spec"]["template"])
    pod["metadata"] |= {"name": "a", "creationTimestamp": "2026"}
    pod["metadata"]["labels"]["pod-template-hash"] = "1"
    pod["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": "server-1"}]
    world.servers = [pod]
    world.logs["a"] = "non-default args: {'model': 'acme/moe', 'tensor_parallel_size': 2}"
    world.settle()
    world.read_models(MODELS)
    assert [shape.intermediate for shape in world.work.shapes] == [384]


OTHER_FILE = H100_FILE.replace("768", "512")
INVARIANT = {"env": [{"name": "VLLM_BATCH_INVARIANT", "value": "1"}]}


@pytest.mark.parametrize(
    ("line", "more", "state", "why"),
    [
        ("acme/moe", {}, "Mounted", ""),
        ("acme/moe-chat --moe-backend triton", {}, "Mounted", ""),
        ("acme/moe", {"log": server_log(H100_FILE)}, "Confirmed", ""),
        ("", {"command": ["/start.sh"], "log": server_log(H100_FILE)}, "Confirmed", ""),
        ("acme/moe -tp 2", {}, "Differs", "span 2 GPUs (--tensor-parallel-size=2), but"),
        ("acme/moe -q fp8", {}, "Differs", "It has --quantization=fp8, but"),
        ("acme/moe-fp8", {}, "Differs", "It runs E=128 N=768 hidden=2048 top-8 fp8_w8a8"),
        ("acme/dense", {}, "Differs", "acme/dense is dense"),
        ("/mnt/models", {"log": server_log(moe=None)}, "Differs", "its model is dense"),
        ("/mnt/models", {"log": server_log(OTHER_FILE)}, "Differs", f"looks for {OTHER_FILE}"),
        ("acme/moe --moe-backend cutlass", {}, "Ignored", "--moe-backend=cutlass, which reads no"),
        ("acme/moe", {"log": server_log(moe="FlashInferExperts")}, "Ignored", "FlashInferExperts"),
        ("acme/moe", {"log": server_log(moe="TritonOrCutlassExperts")}, "Ignored", "OrCutlass"),
        ("acme/moe", {"log": server_log()}, "Mounted", ""),
        ("acme/moe", INVARIANT, "Ignored", "VLLM_BATCH_INVARIANT=1"),
        ("acme/moe --all2all-backend deepep_low_latency", {}, "Ignored", "batched kernel"),
        ("acme/fp4", {}, "Ignored", "mxfp4, whose kernels read no config"),
        ("acme/moe --enable-lora", {}, "Stale", "It gets no files: the pod enables LoRA"),
        ("acme/moe", {"image": "mine:1"}, "Stale", "no container has an image that"),
        ("/mnt/models", {}, "Unknown", "the annotation moetune.dev/model"),
        ("", {"command": ["/start.sh"]}, "Unknown", "the annotation moetune.dev/args"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_state_of_a_server(line, more, state, why):
    world = following("acme/moe")
    world.succeed()
    start(world, line, **more)
    (server,) = world.status.servers
    assert (server.workload, server.state, why in server.reason) == ("Pod/a", state, True), server
    assert world.condition("Effective")[0] == str(state not in ("Differs", "Ignored", "Stale"))


def test_a_server_differs_from_the_files_of_its_last_model_until_its_own_are_tuned():
    world = following("acme/moe")
    world.succeed([SHAPE])
    world.workload = deployment("acme/wide")
    start(world, "acme/wide")
    assert world.status.servers[0].state == "Differs"
    world.succeed([replace(SHAPE, hidden=4096)], winner=FAST._replace(stages=5))
    assert (world.status.servers[0].state, world.status.withheld_from) == ("Stale", None)


def test_a_default_backend_that_reads_no_file_counts_only_for_servers_that_use_it():
    world = following("acme/moe")
    world.succeed(backend=Backend(name="FLASHINFER", reads_files=False))
    start(world, "acme/moe --moe-backend triton")
    assert world.condition("Effective") == ("True", "Faster")
    start(world, "acme/moe", "b")
    assert [each.state for each in world.status.servers] == ["Ignored", "Mounted"]
    assert world.condition("Effective") == ("False", "BackendIgnoresFiles")


def test_a_pod_that_runs_another_layer_under_the_same_name_gets_no_files():
    world = following("acme/moe")
    world.succeed()
    assert "span 2 GPUs" in start(world, "acme/large -tp 2")
    assert start(world, "acme/wide", "b") == ""  # Its model has not yet been read.
    world.servers = []
    world.settle()
    assert "another MoE layer than was tuned" in start(world, "acme/wide", "c")
    assert start(world, "acme/moe-chat", "d") == ""


def test_a_workloads_config_map_is_followed_and_a_pods_log_beats_it():
    mounts = {"volumeMounts": [{"name": "v", "mountPath": "/etc/v"}]}
    body = deployment("--config /etc/v/a.yaml", volumes=[{"name": "v", "configMap": {"name": "c"}}])
    body["spec"]["template"]["spec"]["containers"][0] |= mounts
    world = following("acme/moe")
    world.users_config_maps["c"] = {"a.yaml": "model: acme/moe\ntensor-parallel-size: 2"}
    world.workload = body
    world.settle()
    world.read_models(MODELS)
    assert [shape.intermediate for shape in world.work.shapes] == [384]

    pod = body["spec"]["template"] | {"metadata": {"creationTimestamp": ""}}
    pod = ServingPod.of(pod, world.users_config_maps.get)
    logged = replace(pod, log=LogFacts.of("non-default args: {'tensor_parallel_size': 4}"))
    assert [each.serving.server.args.parallelism().tensor for each in (pod, logged)] == [2, 4]


def test_prefill_and_decode_pods_are_separate_servers_with_their_own_traffic():
    found = {}
    for role in ("kv_producer", "kv_consumer", "kv_both"):
        world = following(f'acme/moe --kv-transfer-config \'{{"kv_role": "{role}"}}\'')
        pod = PodFacts.of(world.workload["spec"]["template"]["spec"])
        found[pod.server_id("", None)] = world.status.traffic and world.status.traffic.kind
    assert list(found.values()) == ["prefill", "decode", None]
