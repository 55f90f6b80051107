"""Builds the MoeTuningJob of a policy's server, and reads back what the policy needs of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from moetune._base.cluster_names import GROUP
from moetune._base.schema import digest
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune_operator._policies.discovery import Found, Policy
from moetune_operator._policies.merge import APPLIED_ANNOTATION, applied
from moetune_operator._resource.images import same_repository
from moetune_operator._resource.job import MODE_ANNOTATION, policies_of
from moetune_operator._resource.names import API_VERSION, KIND, Key, Manifest, slug
from moetune_operator._resource.spec import MAX_NEXT_IMAGES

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
    policies: tuple[str, ...]  # the one that holds it first
    server: str
    engine: str
    written: str
    workloads: tuple[str, ...]
    from_pods: Manifest  # the fields of its spec that depend on its pods

    @classmethod
    def of(cls, body: Manifest) -> Self | None:
        meta = body["metadata"]
        if not ((policies := policies_of(meta)) and (server := body["spec"].get("server"))):
            return None
        notes = meta.get("annotations") or {}
        workloads = notes.get(_WORKLOADS_ANNOTATION, "")[:8192].split(",")[:_MAX_WORKLOADS]
        engine, written = (
            notes.get(key, "")[:32] for key in (_ENGINE_ANNOTATION, _SPEC_ANNOTATION)
        )
        return cls(
            meta["name"],
            meta.get("uid", ""),
            policies,
            server,
            engine,
            written if APPLIED_ANNOTATION in notes else "",
            tuple(filter(None, workloads)),
            _from_pods(
                body["spec"].get("rank", 0), body["spec"].get("engine", {}).get("nextImages", [])
            ),
        )


def job_name(found: Found, taken: Collection[str]) -> str:
    """`taken` names the jobs that other policies have for other pods of the same server."""
    model = found.pods[0].serving.model
    name = f"{slug(str(model or '').rpartition('/')[2], 40) or 'server'}-{found.server}"
    return f"{name}-{digest(found.policy.name, length=6)}" if found.rank or name in taken else name


def from_pods(found: Found) -> Manifest:
    engine = (found.policy.raw_spec.get("template") or {}).get("engine") or {}
    running = {pod.serving.image for pod in found.pods}
    images = engine.get("nextImages", ())
    own = [image for image in images if any(same_repository(image, each) for each in running)]
    return _from_pods(found.rank, own[:MAX_NEXT_IMAGES])


def _from_pods(rank: int, next_images: Sequence[str]) -> Manifest:
    fields = {"rank": rank, "engine": next_images and {"nextImages": next_images}}
    return {key: value for key, value in fields.items() if value}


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
    policies: Sequence[Policy],
    key: Key,
    server: str,
    engine: str,
    workloads: Sequence[str],
    more: Manifest,
) -> Manifest:
    """Return the first policy's job. The others own it too, so that it outlives that policy."""
    policy, *others = policies
    spec = job_spec(policy, server, engine) | more
    metadata = {
        "name": key[1],
        "namespace": key[0],
        "labels": {POLICY_LABEL: policy.name},
        "annotations": {
            _SPEC_ANNOTATION: digest([each.uid for each in policies], policy.mode, spec),
            MODE_ANNOTATION: policy.mode,
            _WORKLOADS_ANNOTATION: ",".join(workloads[:_MAX_WORKLOADS]),
            _ENGINE_ANNOTATION: engine,
            **applied(spec),
        },
        "ownerReferences": [
            policy.reference | {"controller": True},
            *(p.reference for p in others),
        ],
    }
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
