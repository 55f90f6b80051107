"""A MoeTuningJob as the reconciler sees it."""

from dataclasses import dataclass

from moetune._base.cluster_names import OWNER_LABEL
from moetune_operator._resource.names import API_VERSION, KIND, POLICY_KIND, Key, Manifest
from moetune_operator._resource.status import Status


def policy_of(metadata: Manifest) -> str | None:
    owners = metadata.get("ownerReferences", ())
    return next((each["name"] for each in owners if each["kind"] == POLICY_KIND), None)


@dataclass(frozen=True)
class TuningJob:
    name: str
    namespace: str
    uid: str
    generation: int
    raw_spec: Manifest
    status: Status
    policy: str | None = None  # the name of the policy that made it

    @classmethod
    def of(cls, body: Manifest) -> "TuningJob":
        meta = body["metadata"]
        status = Status.model_validate(body.get("status") or {})
        identity = meta["name"], meta["namespace"], meta["uid"], meta["generation"]
        return cls(*identity, body["spec"], status, policy_of(meta))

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
