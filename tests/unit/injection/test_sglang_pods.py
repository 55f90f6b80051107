"""How SGLang's pods get a job's files."""

from moetune_operator._injection.inject import inject
from tests.samples import (
    H100_FILE,
    SGLANG,
)
from tests.world import World

MAIN = f"configs/triton_3_6_0/{H100_FILE}"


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
