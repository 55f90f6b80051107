"""Which pods get the decode kernel's plugin, and what the status says of them."""

import copy

import pytest

from moetune._formats.vllm_decode import ACTIVE, file_name
from moetune_operator._injection.inject import inject, inject_first
from moetune_operator._injection.mounts import without_mounts
from moetune_operator._injection.pod_facts import PodFacts
from moetune_operator._resource.status import RolloutStatus
from moetune_operator._runtime.settings import Settings
from tests.samples import H100, H100_FILE, SHAPE, against, decoding, server_log, verified
from tests.tenant import serving_pod
from tests.unit.jobs.test_servers import following
from tests.unit.jobs.test_setups import TRITON, admit, end, run

ALLOWED = Settings(allow_decode_kernel=True)
FILE, SITE = file_name(SHAPE, H100), "/usr/local/lib/python3.12/dist-packages"
WITH = {"decode_kernel": True, "site_packages": SITE}


def tuned(result=None, settings=ALLOWED, apply=(), backend=None, **proof):
    spec = {"apply": {"decodeKernel": True} | dict(apply)}
    world = following("acme/moe", settings=settings, **spec)
    return end(world, verified(decoding(result or against()), backend, **WITH | proof))


def admitted(world, spec=(), **container):
    pod = serving_pod(command=["vllm", "serve", "acme/moe"], **container)
    pod["spec"] |= dict(spec)
    inject_first(pod["spec"], PodFacts.of(pod["spec"]), [("qwen3", world.status)]).apply_to(pod)
    return pod


def test_a_proven_plugin_is_mounted_beside_vllm_and_its_log_confirms_it():
    world = tuned()
    assert (world.status.gain, world.status.devices[0].decode_kernel) == (
        "1.77x",
        "Used at 8 tokens.",
    )
    pod, _, files = admit(world)
    (server,), (copier,) = pod["spec"]["containers"], pod["spec"]["initContainers"]
    assert (files, copier["image"]) == ([H100_FILE, FILE], ALLOWED.tuner_image)
    assert [each["mountPath"] for each in server["volumeMounts"][1:]] == [
        f"{SITE}/moetune_vllm_plugin",
        f"{SITE}/moetune_vllm_plugin-0.dist-info",
    ]
    assert [each["name"] for each in server["env"]] == ["VLLM_TUNED_CONFIG_FOLDER"]
    plain = serving_pod(command=server["command"])["spec"]
    assert without_mounts(pod["spec"]) == plain
    assert "initContainers" not in inject(plain, "qwen3", world.status).spec  # in a template

    log = server_log(H100_FILE)
    state = run(world, copy.deepcopy(pod), log)
    assert (state.state, "does not show the decode kernel" in state.reason) == ("Mounted", True)
    assert run(world, pod, f"{ACTIVE}E=128,N=768 at 8 tokens.\n{log}").state == "Confirmed"
    world.edit(apply={"decodeKernel": False})
    assert (world.status.servers[0].state, admit(world)[2]) == ("Stale", [H100_FILE])


def test_without_the_charts_leave_it_is_not_even_tuned():
    world = following("acme/moe", apply={"decodeKernel": True})
    assert (world.work.options.decode_kernel, world.work.options.verify) == (False, False)
    end(world, against())
    assert "the chart's allowDecodeKernel is false" in world.status.message
    options = following("acme/moe", settings=ALLOWED, apply={"decodeKernel": True}).work.options
    assert (options.decode_kernel, options.verify) == (True, True)


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"decode_kernel": False}, "was not tried"),
        ({"speedup": 1}, "not clearly faster"),
        ({"output_error": 0.9}, "other outputs"),
        ({"steps": [], "problem": "It did not become active."}, "did not become active"),
        ({"site_packages": "/src/vllm"}, "not installed in a site-packages"),
        ({"site_packages": "/etc/../site-packages"}, "not installed in a site-packages"),
        ({"result": against().model_copy(update={"tuner_version": "9.0.0"})}, "another version"),
    ],
)
def test_unproven_it_is_left_out_and_so_is_its_gain(how, why):
    world = tuned(**how)
    pod, _, files = admit(world)
    assert (files, "initContainers" in pod["spec"], world.status.gain) == (
        [H100_FILE],
        False,
        "1.25x",
    )
    assert why in world.status.devices[0].decode_kernel


@pytest.mark.parametrize(
    ("container", "why"),
    [
        ({"args": ["--dtype=bfloat16"]}, "not plainly those that were verified"),
        ({"env": [{"name": "VLLM_PLUGINS", "value": "other"}]}, "VLLM_PLUGINS"),
        ({"volumeMounts": [{"name": "own", "mountPath": "/usr/local"}]}, "a mount of its own"),
        ({"volumeMounts": [{"name": "own", "mountPath": f"{SITE}/vllm"}]}, "a mount of its own"),
    ],
)
def test_a_pod_that_cannot_take_it_gets_the_files_and_is_not_stale(container, why):
    world = tuned()
    pod = admitted(world, **container)
    state = run(world, pod)
    assert ("initContainers" in pod["spec"], state.state) == (False, "Mounted")
    assert why in state.reason


def test_a_pod_must_be_able_to_pull_the_tuners_image():
    secrets = [{"name": "ours"}]
    world = tuned(settings=Settings(allow_decode_kernel=True, tuner_pull_secrets=secrets))
    pods = admitted(world), admitted(world, {"imagePullSecrets": secrets})
    assert ["initContainers" in pod["spec"] for pod in pods] == [False, True]


def test_a_flag_that_wins_only_with_the_plugin_never_comes_without_it():
    world = tuned(against(0.9, 1), backend="triton")
    assert "apply.backend is false" in world.status.devices[0].decode_kernel
    assert admit(world)[1:] == ([], [])
    world = tuned(against(0.9, 1), apply={"backend": True}, backend="triton")
    assert admit(world)[1:] == ([TRITON], [H100_FILE, FILE])
    assert TRITON not in str(admitted(world, env=[{"name": "VLLM_PLUGINS", "value": ""}]))


def test_a_server_that_fails_with_the_plugin_keeps_its_files():
    world = tuned()
    (entry,) = (f"{f.key}={f.digest}" for f in world.status.mounts[0].files if f.name == FILE)
    world.status = world.status.model_copy(update={"rollout": RolloutStatus(withdrawn=[entry])})
    world.settle()
    assert admit(world)[2] == [H100_FILE]
    assert "did not come back" in world.status.devices[0].decode_kernel
