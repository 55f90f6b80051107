"""A pod's set-up never changes under it, and it gets none that was tuned for another image."""

from moetune_operator._jobs.publish.sweep import sweep
from moetune_operator._resource.job import MODE_ANNOTATION
from moetune_operator._resource.names import KIND, POLICY_KIND
from tests.samples import FAST, H100_FILE, IMAGE, against, verified
from tests.simulation.servers import ALL, EVERYTHING, given, proven, serving

LATEST = {"image": "vllm/vllm-openai:latest"}


def test_a_restarted_container_reads_what_it_started_with_until_its_pod_is_gone():
    cluster, unused = serving(), set()
    cluster.add_job(**EVERYTHING)
    cluster.scale(3)
    pod = cluster.pods()[-1]
    files = cluster.files_in(pod)
    assert (given(pod), files[H100_FILE]) == (ALL, proven().files()[H100_FILE])
    cluster.winner = FAST._replace(stages=5)
    cluster.edit(retune="other files")
    assert cluster.files_in(cluster.new_pod()) != files == cluster.files_in(pod)

    def left_after_a_sweep():
        nonlocal unused
        unused = sweep(cluster.api, [""], unused)
        return len(cluster.names(".files"))

    assert [left_after_a_sweep(), left_after_a_sweep()] == [2, 2]
    cluster.delete(KIND, "job")
    assert [left_after_a_sweep(), left_after_a_sweep(), cluster.files_in(pod)] == [2, 1, files]
    cluster.delete("Pod", pod["metadata"]["name"])
    assert [left_after_a_sweep(), left_after_a_sweep()] == [1, 0]


def test_refused_files_are_under_no_key_that_a_patched_template_mounts():
    cluster = serving()
    cluster.tune = lambda work: verified(against(), None)
    cluster.add_job(model=None, tuning={"verify": True})
    (file,) = cluster.status().mounts[0].files
    cluster.tune = lambda work: verified(
        against(winner=FAST._replace(stages=5)), None, output_error=2
    )
    cluster.edit(retune="wrong outputs")
    assert list(cluster.api.get("ConfigMap", "", "job-moetune")["data"]) == [f"unused.{file.key}"]


def test_once_a_tag_has_moved_pods_get_nothing_until_it_is_tuned_again():
    cluster = serving(LATEST)
    cluster.add_job(**EVERYTHING)
    cluster.wait()
    cluster.digest, tune, cluster.tune = "sha256:2", cluster.tune, lambda work: "It failed."
    for replicas in (3, 2):  # It is remembered when the pod that showed it is gone.
        cluster.scale(replicas)
        assert (given(cluster.new_pod()), cluster.status().condition("Effective").status) == (
            set(),
            "False",
        )
    cluster.tune = tune
    cluster.edit(retune="again")
    assert given(cluster.new_pod()) == ALL


def test_a_tag_that_moves_back_gets_its_earlier_files():
    cluster, files = serving(LATEST), []
    cluster.add_job(**EVERYTHING)
    for replicas, digest in enumerate("121", start=3):
        cluster.digest, cluster.winner = f"sha256:{digest}", FAST._replace(stages=5)
        cluster.wait()
        cluster.scale(replicas)
        files.append(cluster.files_in(cluster.new_pod())[H100_FILE])
    assert files[0] == files[2] != files[1]


def test_a_pod_that_names_another_digest_gets_nothing():
    cluster = serving()
    cluster.add_job(**EVERYTHING)
    assert [given(cluster.new_pod(image=f"{IMAGE}@sha256:{n}")) for n in (1, 2)] == [ALL, set()]


def test_a_job_is_not_effective_if_none_of_its_pods_gets_its_files():
    cluster = serving({"env": [{"name": "VLLM_TUNED_CONFIG_FOLDER", "value": "/own"}]})
    cluster.add_job(**EVERYTHING)
    effective = cluster.status().condition("Effective")
    assert (effective.status, "sets VLLM_TUNED_CONFIG_FOLDER" in effective.message) == (
        "False",
        True,
    )


def test_nor_is_it_if_they_have_another_jobs():
    cluster = serving()
    cluster.add_job(**EVERYTHING, rollout={"policy": "OnChange", "soak": "0s"})
    cluster.wait(3)
    cluster.winner = FAST._replace(stages=5)
    cluster.add_job("second", **EVERYTHING, retune="its own")
    assert cluster.reason("Effective") == "Faster"
    assert (
        "have the files of the job job" in cluster.status("second").condition("Effective").message
    )


def test_the_status_names_the_set_up_that_each_pod_runs_also_of_an_earlier_run():
    cluster = serving(replicas=2)
    tune, cluster.tune = cluster.tune, lambda work: None
    cluster.add_job(**EVERYTHING)
    status = cluster.status()
    assert (status.pods.without_current_files, status.servers[0].state) == (0, "Stock")
    cluster.tune, names = tune, []
    for replicas in (3, 4):
        cluster.winner = FAST._replace(stages=replicas + 2)
        cluster.edit(retune=str(replicas))
        cluster.scale(replicas)
        names.append(cluster.status().devices[0].setup)
    found = {each.setup: (each.pods, each.gpus, each.step) for each in cluster.status().servers}
    assert found == {None: (2, 2, None), names[0]: (1, 1, 1.2), names[1]: (1, 1, 1.2)}
    cluster.tune = lambda work: None
    cluster.edit(engine={"image": IMAGE.replace("35", "36")})
    assert "with an earlier set-up: 2" in cluster.status().condition("Effective").message


def test_a_policy_in_tune_mode_is_named_as_the_reason():
    cluster = serving()
    cluster.add_job(apply={"files": False})
    owner = cluster.api.create({"kind": POLICY_KIND, "metadata": {"name": "fleet"}})["metadata"]
    owners = [{"kind": POLICY_KIND, "name": "fleet", "uid": owner["uid"], "controller": True}]
    metadata = {"ownerReferences": owners, "annotations": {MODE_ANNOTATION: "Tune"}}
    cluster.api.patch(KIND, "", "job", {"metadata": metadata})
    cluster.settle()
    assert "the policy fleet is in Tune mode" in cluster.status().message
