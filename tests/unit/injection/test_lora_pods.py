"""Which pods with LoRA adapters get a job's files."""

import pytest

from moetune._kernel.lora_config import KERNELS
from moetune_operator._injection.inject import inject
from moetune_operator._kube.nodes import Node
from tests.samples import (
    H100,
    H200,
    IMAGE,
    PLAIN_LORA,
    result,
    work_of,
)
from tests.world import NVIDIA, PRODUCT, World

FILES = [f"NVIDIA_H100_80GB_HBM3_FUSED_MOE_LORA_{kernel.upper()}.json" for kernel in KERNELS]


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
        ("python3 own.py ${EXTRA_ARGS}", None, "add --no-enable-lora"),
        ("python3 own.py --config=a.yaml --no-enable-lora", None, ""),
        ("", {"ENABLE_LORA": SECRET}, "Set spec.lora"),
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
    whole = result(work.shapes, options=work.options)
    steps = {"steps": dict.fromkeys(range(1, 300), PLAIN_LORA)}
    lora = tuple(each.model_copy(update=steps) for each in whole.shapes[0].lora)
    huge = whole.with_shapes([whole.shapes[0].model_copy(update={"lora": lora})])
    world.end(output=huge.model_dump_json())
    assert "would not fit a ConfigMap" in world.status.message
