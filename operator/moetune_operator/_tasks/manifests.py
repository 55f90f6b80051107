"""Builds a task's Job, and what lets its pod report."""

import re
from collections.abc import Sequence

from pydantic import Field

from moetune._base.cluster_names import GROUP, OWNER_LABEL
from moetune._base.schema import Resource
from moetune._records.task import CHECKPOINT, TASK_VARIABLE, Task
from moetune_operator._resource.names import JOB_LABEL, TASK_LABEL, Manifest, slug
from moetune_operator._tasks.state import Blueprint, Wish

NOTES_ANNOTATION = f"{GROUP}/notes"
BAD_INPUT = 2  # the tuner's exit code when trying again will not help
TASK_KEY_LENGTH = 20
_RBAC = "rbac.authorization.k8s.io"
_MAX_OWNERS = 8


class Notes(Resource):
    """What the operator remembers about a Job. On the Job, since its pod can write the report."""

    wishes: tuple[str, ...] = ()  # those that it ran for
    tries: int = Field(default=1, ge=1, le=100)
    gpus: int = Field(default=0, ge=0, le=16)
    lane: str = ""
    request: str = ""
    shared: bool = False
    address: str | None = None  # once its result is in the bucket

    @property
    def annotations(self) -> dict[str, str]:
        return {NOTES_ANNOTATION: self.model_dump_json(exclude_defaults=True)}


def job_name(wish: Wish, blueprint: Blueprint, suffix: str) -> str:
    """Short enough to be a label. The suffix keeps it from objects that are still being deleted."""
    owner = "shared" if blueprint.shared else slug(wish.job[1], 16)
    return f"{owner}-{slug(blueprint.role, 19)}-{wish.task[1]}-{suffix[:5]}"


def task_of(name: str) -> str | None:
    """The key in the name of a Job or report: the one part of a report that no pod can change."""
    found = re.search(rf"-([0-9a-f]{{{TASK_KEY_LENGTH}}})-\w+$", name)
    return found[1] if found else None


def owners_among(wishes: Sequence[Wish]) -> list[Manifest]:
    """Several, so that the Job outlives the one that asked first. None across namespaces."""
    local = (
        w for w in wishes if w.job[0] == w.task[0] and not (w.blueprint and w.blueprint.shared)
    )
    return list({wish.owner["uid"]: wish.owner for wish in local}.values())[:_MAX_OWNERS]


def build_job(wishes: Sequence[Wish], blueprint: Blueprint, suffix: str, tries: int) -> Manifest:
    first = wishes[0]
    name, (namespace, key) = job_name(first, blueprint, suffix), first.task
    task = Task(namespace=namespace, report=name, work=blueprint.work)
    # Kubernetes would expand $(NAME) in a user's text.
    variable = {"name": TASK_VARIABLE, "value": task.model_dump_json().replace("$", r"\u0024")}
    (container,) = blueprint.pod["containers"]
    pod = blueprint.pod | {
        "serviceAccountName": name,
        "containers": [container | {"env": [*container["env"], variable]}],
    }
    # The tuner must meet the engine's own choice, not files from the webhook.
    labels = {key: value for key, value in blueprint.labels.items() if key != JOB_LABEL}
    labels |= {OWNER_LABEL: "shared" if blueprint.shared else first.job[1], TASK_LABEL: key}
    notes = Notes(
        wishes=tuple(wish.id for wish in wishes),
        tries=tries,
        gpus=blueprint.gpus,
        lane=blueprint.lane,
        request=blueprint.request,
        shared=blueprint.shared,
    )
    bad_input = {"containerName": container["name"], "operator": "In", "values": [BAD_INPUT]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "labels": labels,
            "annotations": notes.annotations,
            "ownerReferences": owners_among(wishes),
        },
        "spec": {
            "backoffLimit": 2,
            "podFailurePolicy": {
                "rules": [
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
                    {"action": "FailJob", "onExitCodes": bad_input},
                ]
            },
            "template": {
                "metadata": {"labels": labels, "annotations": blueprint.annotations},
                "spec": pod,
            },
        },
    }


def build_report(batch_job: Manifest, checkpoint: str) -> Manifest:
    theirs = batch_job["metadata"]
    metadata = {key: theirs[key] for key in ("name", "namespace", "ownerReferences")}
    metadata["labels"] = {key: theirs["labels"][key] for key in (OWNER_LABEL, TASK_LABEL)}
    data = {CHECKPOINT: checkpoint} if checkpoint else {}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def build_access(report: Manifest) -> list[Manifest]:
    """An account that may patch the report and do nothing else. It is deleted with the report."""
    name, namespace = report["metadata"]["name"], report["metadata"]["namespace"]
    owner = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "name": name,
        "uid": report["metadata"]["uid"],
    }
    metadata = {key: report["metadata"][key] for key in ("name", "namespace", "labels")}
    metadata["ownerReferences"] = [owner]
    rule = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name]}
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {
            "apiVersion": f"{_RBAC}/v1",
            "kind": "Role",
            "metadata": metadata,
            "rules": [rule | {"verbs": ["patch"]}],
        },
        {
            "apiVersion": f"{_RBAC}/v1",
            "kind": "RoleBinding",
            "metadata": metadata,
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        },
    ]
