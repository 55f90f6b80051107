"""A MoeTuningJob as the reconciler sees it."""

from dataclasses import dataclass

from moetune._base.cluster_names import GROUP, OWNER_LABEL
from moetune_operator._resource.names import API_VERSION, KIND, POLICY_KIND, Key, Manifest
from moetune_operator._resource.status import Status

MODE_ANNOTATION = f"{GROUP}/policy-mode"


def policies_of(metadata: Manifest) -> tuple[str, ...]:
    owners = metadata.get("ownerReferences", ())
    return tuple(each["name"] for each in owners if each["kind"] == POLICY_KIND)


@dataclass(frozen=True)
class TuningJob:
    name: str
    namespace: str
    uid: str
    generation: int
    raw_spec: Manifest
    status: Status
    policy: str | None = None  # the name of the policy that holds it
    mode: str | None = None  # of that policy

    @classmethod
    def of(cls, body: Manifest) -> "TuningJob":
        meta = body["metadata"]
        status = Status.model_validate(body.get("status") or {})
        identity = meta["name"], meta["namespace"], meta["uid"], meta["generation"]
        policy = next(iter(policies_of(meta)), None)
        mode = policy and (meta.get("annotations") or {}).get(MODE_ANNOTATION)
        return cls(*identity, body["spec"], status, policy, mode)

    @property
    def key(self) -> Key:
        return self.namespace, self.name

    @property
    def reference(self) -> Manifest:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def child(self, name: str, labels: dict[str, str] | None = None) -> Manifest:
        """Return metadata for an object that is deleted with this job, without any finalizer."""
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": (labels or {}) | {OWNER_LABEL: self.name},
            "ownerReferences": [self.reference | {"controller": True}],
        }

    def owns(self, body: Manifest) -> bool:
        return any(ref["uid"] == self.uid for ref in body["metadata"].get("ownerReferences", ()))
