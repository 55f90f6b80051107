"""What release 0.2 stored of one tuning on an H100, and of its cluster in mid-restart."""

import json
from datetime import datetime
from itertools import chain

import pytest

from benchmarks.search_quality import ReplayBenchmarker
from moetune import Result
from moetune._export.sources import find_results
from moetune._plugin.table import parse
from moetune._records.options import Options
from moetune._records.verdict import choose
from moetune._store.runs import open_store
from moetune._tuning.checkpoint import Checkpoint
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import fingerprint, tune_shape
from moetune_operator._jobs.observe.run_records import read_records
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node
from moetune_operator._policies.discovery import Policy
from moetune_operator._policies.jobs import build_job
from moetune_operator._policies.merge import updated
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.policy import PolicySpec, PolicyStatus
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import Status
from moetune_operator._runtime.settings import Settings
from tests.samples import H100_RECORDING
from tests.unit.records.test_stored import STORED, is_whole, load
from tests.world import NVIDIA, World

FOLDER = STORED / "0.2"
RUN, FINGERPRINT = "2339529cb1c1", "eb74241a26f1669c"


def objects(kind):
    return [each for each in load("0.2/cluster.json")["items"] if each["kind"] == kind]


def cluster(edit=None):
    """Return the stored cluster after this version's operator has taken over."""
    (body,), (node,) = objects("MoeTuningJob"), objects("Node")
    world, job = World(Settings(allow_decode_kernel=True)), TuningJob.of(body)
    world.name, world.uid, world.generation = job.name, job.uid, job.generation
    world.spec, world.status, world.jobs, world.reports = job.raw_spec, job.status, {}, {}
    world.task_requests, world.now = [], datetime.fromisoformat(job.status.files_changed)
    world.nodes = {"gpu": Node(node["metadata"]["labels"], NVIDIA)}
    (world.workload,), world.servers = objects("Deployment"), objects("Pod")
    maps = {each["metadata"]["name"]: each for each in objects("ConfigMap")}
    world.config_maps = {n: each for n, each in maps.items() if n.startswith(f"{job.name}-")}
    for data in (m["data"] for m in maps.values() if edit and "run.json" in m["data"]):
        edit(record := json.loads(data["run.json"]))
        data["run.json"] = json.dumps(record)
    world.wait(seconds=10)
    world.read_models({"/mnt/model/config.json": json.loads(maps["model"]["data"]["config.json"])})
    world.wait(seconds=10)
    return world


def test_the_result_opens_whole_with_the_same_name_fingerprint_and_files():
    result = Result.read(FOLDER / "tuned" / "result.json")
    files = {path.name: path.read_text() for path in (FOLDER / "tuned").glob("*device_name=*")}
    assert is_whole(load("0.2/tuned/result.json"), result)
    assert (result.run, result.files(), len(files)) == (RUN, files, 2)
    assert fingerprint(result.environment, result.shapes[0].shape, result.options) == FINGERPRINT


def test_format_2_has_every_timing_and_verification_of_format_1():
    stored, result = load("0.2/tuned/result.json"), Result.read(FOLDER / "tuned" / "result.json")
    (old,), (part,) = stored["shapes"], result.shapes
    files, flag, plugin = result.setups
    assert [(each.backend, each.kernels) for each in result.setups] == [
        *((None, ()), ("triton", ()), ("triton", ("decode",)))
    ]
    for was, setup in zip(stored["verifications"], (plugin, flag), strict=True):
        assert (was.pop("backend"), was.pop("decode_kernel", False)) == ("triton", setup is plugin)
        assert is_whole(was, *setup.verifications)
    plain, ours = (result.tables_of(each)[0] for each in (flag, plugin))
    assert plain.speedups == pytest.approx(part.default.time_ratios)
    table = parse(*result.plugin_files().values())
    for row in old["decode"]["rows"]:
        count, tiles = row["tokens"], row["config"] and [*chain(*row["config"])]
        assert ours.speedups[count] / plain.speedups[count] == pytest.approx(
            row["before_us"] / row["after_us"]
        )
        assert (table.at(count) and list(table.at(count).parameters.values())) == tiles
    assert [f"{each.layer:.2f}" for each in choose(result).gains] == ["1.29", "1.22", "1.00"]
    again = Result.from_json(result.model_dump_json())
    assert (again, again.run, again.files(), files.verifications) == (
        result,
        RUN,
        result.files(),
        (),
    )


def test_a_server_that_has_the_plugin_of_format_1_keeps_it_and_is_not_restarted():
    def proven(record):
        for each in record["result"]["verifications"]:
            each["site_packages"] = "/opt/lib/site-packages"
            each["steps"] = [step | {"before_ms": 2 * step["after_ms"]} for step in each["steps"]]

    world, (published,) = (
        cluster(proven),
        (m for m in objects("ConfigMap") if m["metadata"]["name"].endswith("-moetune")),
    )
    (mount,) = world.status.mounts
    assert not world.is_tuning
    assert world.config_maps[published["metadata"]["name"]]["data"] == published["data"]
    assert ({f.key for f in mount.files}, mount.backends[0].name) == (
        published["data"].keys(),
        "triton",
    )
    assert mount.plugin.servers == mount.backends[0].servers != ()


def test_the_store_gives_the_run_by_request_and_by_fingerprint():
    store = open_store(str(FOLDER / "store"), write=False)
    (result,) = store.reusable("default/b226cf519efa0720", replay=False)
    assert result == Result.read(FOLDER / "tuned" / "result.json")
    assert store.find(FINGERPRINT, replay=False).configs == result.shapes[0].configs
    assert {each.run for each in find_results(str(FOLDER / "store"))} == {RUN}


def test_the_checkpoint_opens_whole_and_its_search_goes_on():
    stored, recording = load("0.2/checkpoint.json"), read_recording(H100_RECORDING)
    checkpoint = Checkpoint.model_validate(stored)
    assert (is_whole(stored, checkpoint), checkpoint.finished[0].fingerprint) == (True, FINGERPRINT)
    options, notes = Options(tokens=(512, 4096), effort="quick"), []
    key = fingerprint(recording.environment, recording.shape, options)
    hooks = SearchHooks(lambda _, text: notes.append(text), lambda _, n: checkpoint.timings(key, n))
    assert tune_shape(ReplayBenchmarker(recording), recording.shape, options, hooks).won
    assert "resuming after 11 configs" in notes


def test_the_run_record_opens_whole():
    (body,) = (each for each in objects("ConfigMap") if "run.json" in each["data"])
    records = read_records(TuningJob.of(*objects("MoeTuningJob")), [body])
    (run,) = records.runs
    assert (run.id, records.remark) == (RUN, "")
    address = cluster().status.devices[0].address
    assert address == f"s3://moetune/runs/default/b226cf519efa0720/{RUN}/"
    assert is_whole(json.loads(body["data"]["run.json"]), run)


@pytest.mark.parametrize(
    ("kind", "part", "model"),
    [
        ("MoeTuningJob", "spec", Spec),
        ("MoeTuningJob", "status", Status),
        ("MoeTuningPolicy", "spec", PolicySpec),
        ("MoeTuningPolicy", "status", PolicyStatus),
    ],
)
def test_each_resource_opens_whole(kind, part, model):
    (body,) = objects(kind)
    assert is_whole(body[part], model.model_validate(body[part]))


def test_the_status_of_the_real_job_opens_whole():
    assert is_whole(load("0.2/status.json"), Status.model_validate(load("0.2/status.json")))


def test_the_policy_keeps_its_job_as_it_is():
    (job,), policy = objects("MoeTuningJob"), Policy.of(*objects("MoeTuningPolicy"))
    (server,) = {ServingPod.of(each).server_id for each in objects("Pod")}
    wanted = build_job(
        [policy], ("default", job["metadata"]["name"]), server, "vllm", ["Deployment/moe"], {}
    )
    assert (updated(job, wanted)["spec"], server) == (job["spec"], job["spec"]["server"])


def test_the_job_in_mid_restart_goes_on_without_a_new_tuning():
    world, before = cluster(), TuningJob.of(*objects("MoeTuningJob")).status
    assert (world.is_tuning, world.status.devices[0].run) == (False, RUN)
    assert (world.condition("Ready"), world.status.rollout) == (("True", "Tuned"), before.rollout)
