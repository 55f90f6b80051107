"""Whatever a tenant or its pods write, the operator decides something, in bounded memory."""

import json

from hypothesis import given
from hypothesis import strategies as st

from moetune._records.options import Lora, Options
from moetune_operator._injection.inject import choose_mounts, inject
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._tasks.manifests import NOTES_ANNOTATION
from tests.fuzzing import bounded_memory, mutations, seeded
from tests.samples import FAST, IMAGE, INLINE_SHAPE, SGLANG, result, tuning_job
from tests.world import World

SPEC = {"lora": {"maxLoras": 8}, "tuning": {"compareBackends": True}}
OPTIONS = Options(lora=Lora(max_loras=[8], ranks=[16]), compare_backends=True)
WORDS = st.sampled_from(
    [
        *(
            "--enable-lora",
            "--max-loras",
            "--max-loras=8",
            "8",
            "0",
            "-tp",
            "²",
            "9" * 5000,
            "--config",
        ),
        *("$(A)", "${LORA_ARGS}", "$", "'", '"', "\\", "=", "nixl_ep", "--no-enable-lora", ""),
    ]
) | st.text(max_size=6)
NAMES = st.sampled_from(["A", "LORA_ARGS", "ENABLE_LORA", "VLLM_TUNED_CONFIG_FOLDER"])
VOLUMES = st.sampled_from(["own", "moetune-0123abcd", "moetune-0123abcd-merged"])
PATHS = st.sampled_from(
    ["/", "/etc", "/etc/moetune/vllm", "/etc/moetune/sglang/a", "/m", "m", "//"]
)
CONTAINERS = st.fixed_dictionaries(
    {"image": st.sampled_from([IMAGE, SGLANG["image"], "@", ":", "a:/", ""])},
    optional={
        "command": st.lists(WORDS, max_size=3),
        "args": st.lists(WORDS, max_size=6),
        "env": st.lists(
            st.fixed_dictionaries({"name": NAMES}, optional={"value": WORDS}), min_size=1
        ),
        "envFrom": st.just([{"secretRef": {"name": "a"}}]),
        "volumeMounts": st.lists(
            st.fixed_dictionaries({"name": VOLUMES, "mountPath": PATHS}), min_size=1
        ),
    },
)
EXPRESSIONS = st.sampled_from(
    [{"key": "a", "operator": "In", "values": ["b"]}, {"key": "a", "operator": "Exists"}]
)
TERMS = st.lists(st.fixed_dictionaries({}, optional={"matchExpressions": st.lists(EXPRESSIONS)}))
# What the API server lets through: the types are right, but a mutating webhook sees the rest raw.
PODS = st.fixed_dictionaries(
    {
        "containers": st.lists(CONTAINERS, min_size=1, max_size=3).map(
            lambda each: [c | {"name": f"c{index}"} for index, c in enumerate(each)]
        )
    },
    optional={
        "volumes": st.lists(VOLUMES, unique=True, min_size=1).map(
            lambda names: [{"name": name, "configMap": {}} for name in names]
        ),
        "affinity": TERMS.map(
            lambda terms: {
                "nodeAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}
                }
            }
        ),
    },
)


def tuned(**spec):
    world = World(**spec)
    world.succeed()
    return world


STATUSES = [tuned(**SPEC).status, tuned(engine=SGLANG).status]


def assert_status_is_sound(world):
    json.dumps(world.status.manifest(), allow_nan=False, ensure_ascii=False).encode()
    assert world.status.message.isprintable()
    assert 0 < len(world.status.message) <= 500


@seeded
@given(PODS, st.sampled_from(STATUSES), st.text(max_size=20))
def test_any_pod_keeps_what_is_its_own_and_stays_valid(spec, status, annotation):
    with bounded_memory():
        done = inject(spec, "qwen3", status)
        metadata = {"creationTimestamp": "", "annotations": {"moetune.dev/files": annotation}}
        pod = ServingPod.of({"metadata": metadata, "spec": done.spec | {"nodeName": "a"}})
        choose_mounts(pod.facts, "qwen3", status)
    assert done.files or done.warnings
    assert inject(done.spec, "qwen3", status) == done
    for before, after in zip(spec["containers"], done.spec["containers"], strict=True):
        assert [after.get(key) for key in ("command", "args")] == [
            before.get(key) for key in ("command", "args")
        ]
        for key, field in (("env", "name"), ("volumeMounts", "mountPath")):
            own = before.get(key, [])
            added = after.get(key, [])[len(own) :]
            assert after.get(key, [])[: len(own)] == own
            assert not {each[field] for each in added} & {each[field] for each in own}


@seeded
@given(mutations(result(options=OPTIONS).model_dump(mode="json")))
def test_any_reported_result_is_published_or_refused(output):
    world = World(**SPEC)
    with bounded_memory():
        world.end(output=json.dumps(output))
    assert world.condition("Ready") in {("True", "Tuned"), ("False", "ResultRefused")}
    assert_status_is_sound(world)


@seeded
@given(mutations([INLINE_SHAPE | {"dtype": "fp8_w8a8", "blockShape": [128, 128]}]))
def test_any_reported_plan_is_tuned_or_refused(output):
    world = World(model={"name": "a/b"})
    with bounded_memory():
        world.end(output=json.dumps(output))
    assert world.condition("Ready")[1] in ("Tuning", "PlanFailed")
    assert_status_is_sound(world)


@seeded
@given(mutations({"progress": {"percent": 5, "text": "a"}, "notes": {"tries": 1, "wishes": ["a"]}}))
def test_any_progress_and_notes_leave_the_job_running(written):
    world = World()
    world.report["progress"] = json.dumps(written.get("progress"))
    world.job["metadata"]["annotations"][NOTES_ANNOTATION] = json.dumps(written.get("notes"))
    with bounded_memory():
        world.show_pod({"phase": "Running"})
    assert world.condition("Ready") == ("False", "Tuning")
    assert_status_is_sound(world)


@seeded
@given(st.data())
def test_any_run_record_leaves_the_job_with_a_status(data):
    world = tuned()
    (record,) = (body for name, body in world.config_maps.items() if name.endswith(".run"))
    stored = json.loads(record["data"]["run.json"]) | {"serial": 1}
    stored["result"]["created"] = "2026-01-01T00:00:00Z"
    record["data"]["run.json"] = json.dumps(data.draw(mutations(stored)))
    with bounded_memory():
        world.settle()
    assert_status_is_sound(world)


@seeded
@given(
    mutations(
        tuning_job(
            parallelism=[{"tensor": 2, "expert": True}],
            tuning={"searchSpace": {"configs": [FAST.settings()]}, "timeLimit": "1m"},
        )["spec"]["tuning"]
    )
)
def test_any_tuning_options_are_tuned_or_refused(tuning):
    with bounded_memory():
        world = World(tuning=tuning)
    assert world.condition("Ready")[1] in ("Tuning", "InvalidSpec", "PlanFailed")
    assert_status_is_sound(world)
