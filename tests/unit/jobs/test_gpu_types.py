"""GPU types that share a file's name, or have nothing to tune."""

import json

import pytest

from moetune_operator._injection.inject import inject
from moetune_operator._kube.nodes import Node
from tests.samples import FAST, H100_FILE, H200, H200_FILE, IMAGE
from tests.world import NVIDIA, PRODUCT, World

NVL = "NVIDIA H200 NVL"
LABELS = {name: {PRODUCT: name.replace(" ", "-")} for name in (H200, NVL)}
STAGES = {H200: 5, NVL: 6}
WHY = "There is nothing to tune on this GPU."


def nodes(*products):
    return {name: Node({PRODUCT: name}, NVIDIA) for name in products}


@pytest.fixture
def world():
    """Both kinds of H200 are there, and the plain one is tuned."""
    world = World(nodes=nodes("NVIDIA-H200"))
    world.succeed(device=H200, winner=FAST._replace(stages=STAGES[H200]))
    assert stages_for(world) == [STAGES[H200]]
    world.nodes |= nodes("NVIDIA-H200-NVL")
    world.settle()
    return world


def pod(**spec):
    return {"containers": [{"name": "s", "image": IMAGE}]} | spec


def stages_for(world, **spec):
    """Return which run each mounted file is from."""
    volumes = inject(pod(**spec), "qwen3", world.status).spec.get("volumes", ())
    items = [item for volume in volumes for item in volume["configMap"]["items"]]
    assert {item["path"] for item in items} <= {H200_FILE}
    data = world.config_maps["qwen3-moetune"]["data"]
    return [json.loads(data[item["key"]])["8"]["num_stages"] for item in items]


def test_each_card_gets_only_its_own_file(world):
    world.succeed(device=NVL, winner=FAST._replace(stages=STAGES[NVL]))
    for card, labels in LABELS.items():
        assert stages_for(world, nodeSelector=labels | {"zone": "a"}) == [STAGES[card]]
    term = {
        "matchExpressions": [{"key": PRODUCT, "operator": "In", "values": [LABELS[NVL][PRODUCT]]}]
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    assert stages_for(world, affinity={"nodeAffinity": required}) == [STAGES[NVL]]
    assert stages_for(world) == []
    assert f"share the name {H200_FILE}" in inject(pod(), "qwen3", world.status).warnings[0]


@pytest.mark.parametrize("nothing_won", [False, True], ids=["not-tuned", "nothing-won"])
def test_a_card_without_a_file_does_not_get_the_others(world, nothing_won):
    if nothing_won:
        world.succeed(device=NVL, winner=None)
    assert stages_for(world) == stages_for(world, nodeSelector=LABELS[NVL]) == []
    assert stages_for(world, nodeSelector=LABELS[H200]) == [STAGES[H200]]


def test_it_is_effective_only_once_every_server_names_its_card(world):
    world.succeed(device=NVL)
    assert world.condition("Effective") == ("False", "SharedFileName")
    assert H200_FILE in world.status.message
    metadata = {"creationTimestamp": "2000-01-01T00:00:00Z"}
    for selector, effective in ((LABELS[H200], "True"), ({}, "False")):
        spec = pod(nodeName="NVIDIA-H200", nodeSelector=selector)
        world.servers.append({"metadata": metadata, "spec": spec})
        world.settle()
        assert world.condition("Effective")[0] == effective


def test_a_slice_of_the_same_card_is_no_other_type():
    world = World(nodes=nodes("NVIDIA-H200", "NVIDIA-H200-MIG-1g.18gb", "NVIDIA-H200-SHARED"))
    world.succeed(device=H200)
    assert (stages_for(world), world.condition("Effective")[0]) == ([FAST.stages], "True")


def test_a_gpu_with_nothing_to_tune_keeps_no_job_from_ready():
    world = World(nodes=nodes("A100"))
    world.end(skipped=WHY)
    assert world.condition("Ready") == ("True", "Tuned")
    assert world.condition("Effective") == ("False", "NothingToTune")
    world.nodes |= nodes("H100")
    world.settle()
    world.succeed()
    assert [world.condition(kind)[0] for kind in ("Ready", "Effective")] == ["True"] * 2
    assert (list(world.served()[IMAGE]), world.status.devices_done) == ([H100_FILE], "2/2")
    assert f"a100: {WHY}" in world.status.message
    world.edit(rollout={"policy": "Never"})
    assert (world.condition("Ready")[0], world.is_tuning) == ("True", False)
