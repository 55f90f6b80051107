"""Builds the MoeTuningJob of a policy's server, and reads back what the policy needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from moetune._base.cluster_names import GROUP
from moetune._base.schema import digest
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune_operator._policies.discovery import Found, Policy
from moetune_operator._policies.merge import APPLIED_ANNOTATION, applied, merged
from moetune_operator._resource.job import policy_of
from moetune_operator._resource.names import API_VERSION, KIND, Manifest, slug
from moetune_operator._resource.spec import Spec

POLICY_LABEL = f"{GROUP}/policy"
_SPEC_ANNOTATION = f"{GROUP}/policy-spec"  # a digest of what the policy last wrote
_WORKLOADS_ANNOTATION = f"{GROUP}/workloads"  # that last ran the server
_ENGINE_ANNOTATION = f"{GROUP}/engine"
_SECTIONS = ("tuning", "apply", "rollout", "pod")
_MAX_WORKLOADS = 16


@dataclass(frozen=True)
class OwnedJob:
    name: str
    uid: str
    policy: str
    server: str
    engine: str
    written: str
    workloads: tuple[str, ...]

    @classmethod
    def of(cls, body: Manifest) -> Self | None:
        meta = body["metadata"]
        if not ((policy := policy_of(meta)) and (server := body["spec"].get("server"))):
            return None
        notes = meta.get("annotations") or {}
        workloads = notes.get(_WORKLOADS_ANNOTATION, "")[:8192].split(",")[:_MAX_WORKLOADS]
        engine, written = (
            notes.get(key, "")[:32] for key in (_ENGINE_ANNOTATION, _SPEC_ANNOTATION)
        )
        return cls(
            meta["name"],
            meta.get("uid", ""),
            policy,
            server,
            engine,
            written if APPLIED_ANNOTATION in notes else "",
            tuple(filter(None, workloads)),
        )


def job_name(found: Found) -> str:
    model = found.pods[0].serving.model
    return f"{slug(str(model or '').rpartition('/')[2], 40) or 'server'}-{found.server}"


def job_spec(policy: Policy, server: str, engine: str) -> Manifest:
    template = policy.raw_spec.get("template") or {}
    spec = {key: template.get(key) or {} for key in _SECTIONS}
    if policy.mode != "Serve":
        spec["apply"] = spec["apply"] | {"files": False}
        spec["rollout"] = spec["rollout"] | {"policy": "Never"}
    # One template serves all engines, so each job leaves out what its own engine lacks.
    if engine in ENGINES and not ENGINES[engine].features >= {Feature.COMPARE, Feature.VERIFY}:
        spec["tuning"] = spec["tuning"] | {"compareBackends": False, "verify": False}
    return spec | {"podSelector": policy.raw_spec.get("podSelector") or {}, "server": server}


def build_job(
    policy: Policy, namespace: str, name: str, server: str, engine: str, workloads: Sequence[str]
) -> Manifest:
    spec = job_spec(policy, server, engine)
    metadata = {
        "name": name,
        "namespace": namespace,
        "labels": {POLICY_LABEL: policy.name},
        "annotations": {
            _SPEC_ANNOTATION: digest(policy.uid, spec),
            _WORKLOADS_ANNOTATION: ",".join(workloads[:_MAX_WORKLOADS]),
            _ENGINE_ANNOTATION: engine,
            **applied(spec),
        },
        "ownerReferences": [policy.reference | {"controller": True}],
    }
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}


def updated(present: Manifest, wanted: Manifest) -> Manifest:
    """Return a job with the policy's changes, except in the fields that someone else has set."""
    job = merged(present, wanted["spec"], Spec().manifest())
    theirs, ours = job["metadata"], wanted["metadata"]
    notes = {key: text for key, text in ours["annotations"].items() if key != APPLIED_ANNOTATION}
    metadata = {
        "labels": theirs.get("labels", {}) | ours["labels"],
        "annotations": theirs["annotations"] | notes,
        "ownerReferences": ours["ownerReferences"],
    }
    return job | {"metadata": theirs | metadata}
