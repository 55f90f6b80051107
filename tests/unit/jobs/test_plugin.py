"""Which pods get the plugin, and what the status says of them."""

import copy

import pytest

from moetune._plugin.log_lines import SERVES, STANDS_ASIDE
from moetune._records import verdict
from moetune_operator._injection.inject import inject, inject_first
from moetune_operator._injection.mounts import without_mounts
from moetune_operator._injection.pod_facts import PodFacts
from moetune_operator._jobs.publish import setups
from moetune_operator._resource.status import RolloutStatus
from moetune_operator._runtime.settings import Settings
from moetune_operator._servers.log_facts import LogFacts
from tests.samples import H100_FILE, against, server_log, verified, with_plugin
from tests.tenant import serving_pod
from tests.unit.jobs.test_servers import following
from tests.unit.jobs.test_setups import TRITON, admit, end, run

ALLOWED = Settings(allow_kernels=True)
(FILE,), SITE = with_plugin(against()).plugin_files(), "/usr/local/lib/python3.12/dist-packages"
WITH = {"plugin": True, "site_packages": SITE}


def tuned(result=None, settings=ALLOWED, apply=(), backend=None, table=(), **proof):
    spec = {"apply": {"kernels": True} | dict(apply)}
    world = following("acme/moe", settings=settings, **spec)
    return end(
        world,
        verified(with_plugin(result or against(), backend, **dict(table)), backend, **WITH | proof),
    )


def admitted(world, spec=(), **container):
    pod = serving_pod(command=["vllm", "serve", "acme/moe"], **container)
    pod["spec"] |= dict(spec)
    inject_first(pod["spec"], PodFacts.of(pod["spec"]), [("qwen3", world.status)]).apply_to(pod)
    return pod


def test_a_proven_plugin_is_mounted_beside_vllm_and_its_log_confirms_it():
    world = tuned()
    assert (world.status.gain, world.status.devices[0].kernels) == (
        "1.77x",
        "Used: decode at 5-12.",
    )
    pod, _, files = admit(world)
    (server,), (copier,) = pod["spec"]["containers"], pod["spec"]["initContainers"]
    assert (files, copier["image"]) == ([H100_FILE, FILE], ALLOWED.plugin_image)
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
    assert (state.state, "does not show that it serves" in state.reason) == ("Mounted", True)
    assert run(world, pod, f"{SERVES}E=128,N=768: decode at 5-12\n{log}").state == "Confirmed"
    world.edit(apply={"kernels": False})
    assert (world.status.servers[0].state, admit(world)[2]) == ("Stale", [H100_FILE])


def test_without_the_charts_leave_it_is_measured_but_not_verified():
    world = following("acme/moe", apply={"kernels": True})
    assert (world.work.options.verify_kernels, world.work.options.verify) == (False, False)
    end(world, with_plugin(against()))
    assert "the chart's allowKernels is false" in world.status.message
    options = following("acme/moe", settings=ALLOWED, apply={"kernels": True}).work.options
    assert (options.verify_kernels, options.verify) == (True, True)


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"plugin": False}, "was not tried"),
        ({"speedup": 1}, "not clearly faster"),
        ({"output_error": 0.9}, "other outputs"),
        ({"steps": [], "problem": "It did not become active."}, "did not become active"),
        ({"site_packages": "/src/vllm"}, "not installed in a site-packages"),
        ({"site_packages": "/etc/../site-packages"}, "not installed in a site-packages"),
        ({"table": {"source": "other"}}, "another version"),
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
    assert why in world.status.devices[0].kernels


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
    world = tuned(settings=Settings(allow_kernels=True, tuner_pull_secrets=secrets))
    pods = admitted(world), admitted(world, {"imagePullSecrets": secrets})
    assert ["initContainers" in pod["spec"] for pod in pods] == [False, True]


def test_a_flag_that_wins_only_with_the_plugin_never_comes_without_it():
    world = tuned(against(0.9, 1), backend="triton")
    assert "apply.backend is false" in world.status.devices[0].kernels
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
    assert "did not come back" in world.status.devices[0].kernels


def on_cutlass(**how):
    """The plugin is proven with and without the flag, and is faster with it."""
    both = with_plugin(with_plugin(against(1.5, 1.5)), "triton")
    both = verified(verified(both, None, **WITH), "triton", **WITH)
    world = following("acme/moe", settings=ALLOWED, apply={"kernels": True} | how)
    own, pinned = (next(iter(both.plugin_files(each))) for each in both.setups[2:])
    return end(world, both), own, pinned


def test_on_another_backend_it_comes_with_no_flag_and_its_log_decides_the_state():
    stock, (world, own, _) = admit(following("acme/moe"))[0], on_cutlass()
    pod, flags, files = admit(world)
    assert (flags, files, world.status.gain, world.status.needs) == ([], [own], "1.41x", None)
    assert (run(world, stock).state, world.condition("Effective")[0]) == ("Stale", "True")
    log = server_log(moe="CutlassExpertsFp8")
    assert run(world, pod, f"{SERVES}E=128,N=768: decode at 5-12\n{log}").state == "Confirmed"
    state = run(world, pod, f"{STANDS_ASIDE}its outputs differ\n{log}")
    assert (state.state, state.reason) == ("Ignored", "The plugin stands aside: its outputs differ")
    assert world.condition("Effective")[0] == "False"


def test_a_pod_gets_the_table_of_the_backend_that_it_will_run():
    world, own, pinned = on_cutlass(backend=True)
    assert admit(world)[1:] == ([TRITON], [H100_FILE, pinned])
    assert admit(world, labels={"leaderworkerset.sigs.k8s.io/name": "g"})[1:] == ([], [own])


def test_a_log_is_read_on_until_the_plugin_has_checked_itself():
    start = (
        f"moetune's plugin honours a key.\nUsing configuration from /a/{H100_FILE} for MoE layer\n"
    )
    assert [LogFacts.of(start + more).is_final for more in ("", f"{SERVES}all")] == [False, True]


def test_by_default_it_is_measured_and_offered_but_not_given():
    world = end(following("acme/moe", settings=ALLOWED), with_plugin(against()))
    gain = world.status.devices[0].gain
    assert (admit(world)[2], world.status.gain) == ([H100_FILE], "1.25x")
    assert (gain.layer, gain.with_plugin, gain.without_plugin) == ("1.25x", "1.77x", "1.25x")
    assert "would be 1.77x as fast" in world.status.message
    assert "apply.kernels is false. Set it to true" in world.status.message
    assert not following("acme/moe", tuning={"kernels": False}).work.options.kernel_names


@pytest.mark.parametrize(
    ("chart", "apply", "is_alone"),
    [
        ("allow_kernels", "kernels", False),
        ("allow_kernels", "decodeKernel", True),
        ("allow_decode_kernel", "decodeKernel", True),
        ("allow_decode_kernel", "kernels", True),
    ],
)
def test_the_decode_kernel_can_be_allowed_alone(chart, apply, is_alone):
    how = {"settings": Settings(**{chart: True}), "apply": {"kernels": False} | {apply: True}}
    assert following("acme/moe", **how).work.options.decode_kernel == is_alone
    given = [FILE in admit(tuned(table={"kernel": k}, **how))[2] for k in ("decode", "other")]
    assert given == [True, not is_alone]


def test_only_a_changed_plugin_is_verified_again(monkeypatch):
    world = tuned(against().model_copy(update={"tuner_version": "0.2.1"}))
    assert (world.is_tuning, admit(world)[2]) == (False, [H100_FILE, FILE])
    monkeypatch.setattr("moetune_operator._jobs.observe.run_records.source_digest", lambda: "new")
    world.settle()
    assert (world.is_tuning, admit(world)[2]) == (True, [H100_FILE])


def test_a_run_is_judged_once_in_a_decision(monkeypatch):
    world, calls = tuned(), []
    run(world, admit(world)[0])
    monkeypatch.setattr(setups, "choose", lambda *args: calls.append(1) or verdict.choose(*args))
    world._step_job()
    assert len(calls) == 1


@pytest.mark.parametrize("policy", ["Always", "IfNotPresent"])
def test_a_second_call_keeps_what_other_admission_steps_made_of_the_plugin(policy):
    world = tuned()
    spec = admitted(world, imagePullPolicy=policy)["spec"]
    assert spec["initContainers"][0]["imagePullPolicy"] == policy
    spec["initContainers"][0] |= {"image": "mirror/plugin", "imagePullPolicy": "Always"}
    spec["containers"][0]["env"].append({"name": "LATER", "value": "1"})
    assert (
        inject_first(copy.deepcopy(spec), PodFacts.of(spec), [("qwen3", world.status)]).spec == spec
    )


def test_a_server_that_pins_a_backend_gets_the_plugin_on_that_backend():
    line = "acme/moe --moe-backend cutlass"
    world = following(line, settings=ALLOWED, apply={"kernels": True, "backend": True})
    assert world.work.options.moe_backend == "cutlass"
    end(world, verified(with_plugin(against(0.9, 0.9, options=world.work.options)), None, **WITH))
    pod, flags, files = admit(world, line)
    assert (flags, [name.partition(",")[0] for name in files]) == ([], ["moetune-table"])
    log = f"{SERVES}E=128,N=768: decode at 5-12\n{server_log(moe='CutlassExpertsFp8')}"
    assert run(world, pod, log).state == "Confirmed"
