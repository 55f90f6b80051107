"""A policy never overwrites a field that someone else has set."""

from unittest.mock import Mock

import pytest

from moetune_operator._policies.default_policy import keep_default_policy
from moetune_operator._policies.discovery import Policy
from moetune_operator._policies.jobs import build_job
from moetune_operator._policies.merge import APPLIED_ANNOTATION, updated
from moetune_operator._resource.spec import Spec

ON_CHANGE = {"policy": "OnChange"}


def wanted(mode="Serve", **template):
    policy = Policy("all", "uid", 1, {"mode": mode, "template": template})
    return build_job([policy], ("ml", "job"), "0" * 12, "vllm", ["Deployment/a"], {})


def stored(job, **edits):
    """The job after an edit, with the defaults that the API server fills in."""
    spec = job["spec"] | {key: job["spec"].get(key, {}) | each for key, each in edits.items()}
    defaults = {key: getattr(Spec(), key).manifest() for key in ("apply", "rollout")}
    return job | {"spec": spec | {key: each | spec[key] for key, each in defaults.items()}}


def after(job, *policies):
    for each in policies:
        job = stored(updated(job, each))
    return job


def spec_of(job):
    return Spec.model_validate(job["spec"])


def test_the_off_switch_outlasts_every_edit_of_the_policy():
    job = stored(wanted(rollout=ON_CHANGE), apply={"files": False}, pin={"h100": "abcd"})
    later = wanted(rollout=ON_CHANGE | {"deadline": "1h"}, apply={"files": True, "backend": True})
    spec = spec_of(after(job, later, wanted("Tune"), wanted(), later))
    assert (spec.apply.files, spec.pin) == (False, {"h100": "abcd"})
    assert (spec.rollout.deadline, spec.apply.backend) == ("1h", True)


def test_an_edit_back_to_the_default_is_an_edit_too():
    job = stored(wanted(rollout=ON_CHANGE), rollout={"policy": "Never"})
    rollout = spec_of(after(job, wanted(rollout=ON_CHANGE | {"method": "Evict"}))).rollout
    assert (rollout.policy, rollout.method) == ("Never", "Evict")


def test_a_field_that_is_set_back_follows_the_policy_again():
    job = after(stored(wanted(), apply={"files": False}), wanted(rollout=ON_CHANGE))
    assert not spec_of(after(stored(job, apply={"files": True}), wanted("Tune"))).apply.files


def test_what_the_policy_drops_goes_and_what_a_user_added_beside_it_stays():
    first = wanted(pod={"labels": {"a": "1"}}, tuning={"tokens": [1], "searchSpace": {}})
    job = stored(first, pod={"labels": {"a": "1", "mine": "2"}})
    spec = after(job, wanted())["spec"]
    assert (spec["pod"], spec["tuning"]) == ({"labels": {"mine": "2"}}, {})


@pytest.mark.parametrize("note", ["", "[1]", "7", "[" * 100_000], ids=len)
def test_without_a_readable_annotation_an_edited_job_keeps_its_fields(note):
    job = stored(wanted(), apply={"files": False})
    job["metadata"]["annotations"][APPLIED_ANNOTATION] = note
    spec = spec_of(after(job, wanted(), wanted(rollout=ON_CHANGE)))
    assert (spec.apply.files, spec.rollout.policy) == (False, "OnChange")


def test_the_charts_policy_keeps_an_edit_by_hand_through_an_upgrade():
    api = Mock()
    assert keep_default_policy(api, {"mode": "Serve", "template": {}}, [])
    (policy,) = api.create.call_args.args
    policy["spec"] = {"mode": "Tune", "template": {"apply": {"files": False, "backend": False}}}
    values = {"mode": "Serve", "template": {"rollout": {"deadline": "1h"}}}
    assert keep_default_policy(api, values, [policy])
    (policy,) = api.replace.call_args.args
    template = {"apply": {"files": False, "backend": False}, "rollout": {"deadline": "1h"}}
    assert policy["spec"] == {"mode": "Tune", "template": template}
    assert not keep_default_policy(api, values, [policy])
