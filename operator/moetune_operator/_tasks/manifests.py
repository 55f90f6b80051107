"""Builds a task's Job, its report ConfigMap, and the account that may write the report."""

import re
from collections.abc import Sequence

from pydantic import Field

from moetune._base.cluster_names import GROUP, OWNER_LABEL
from moetune._base.schema import Resource
from moetune._records.task import CHECKPOINT, Task
from moetune_operator._kube.client import new_object
from moetune_operator._resource.names import JOB_LABEL, TASK_LABEL, Manifest, slug
from moetune_operator._tasks.state import JobTemplate, TaskRequest

NOTES_ANNOTATION = f"{GROUP}/notes"
BAD_INPUT = 2  # the tuner's exit code when trying again will not help
TASK_KEY_LENGTH = 20
_MAX_OWNERS = 8


class JobAnnotation(Resource):
    """The operator's state about a Job, kept on the Job, where its pod cannot write."""

    # The aliases are the stored keys.
    task_requests: tuple[str, ...] = Field(default=(), alias="wishes")
    tries: int = Field(default=1, ge=1, le=100)
    gpus: int = Field(default=0, ge=0, le=16)
    scheduling_hash: str = Field(default="", alias="lane")
    request: str = ""
    shared: bool = False
    address: str | None = None  # once its result is in the bucket

    @property
    def annotations(self) -> dict[str, str]:
        return {NOTES_ANNOTATION: self.model_dump_json(exclude_defaults=True)}


def task_of(name: str) -> str | None:
    """Return the task key in the name of a Job or report. No pod can change a name."""
    found = re.search(rf"-([0-9a-f]{{{TASK_KEY_LENGTH}}})-\w+$", name)
    return found[1] if found else None


def owners_among(task_requests: Sequence[TaskRequest]) -> list[Manifest]:
    """Return a Job's owners in its namespace. It has several, to outlive the first."""
    local = (each for each in task_requests if each.tuning_job[0] == each.task[0])
    local = (each for each in local if not (each.job_template and each.job_template.shared))
    return list({each.owner["uid"]: each.owner for each in local}.values())[:_MAX_OWNERS]


def build_job(
    task_requests: Sequence[TaskRequest], job_template: JobTemplate, suffix: str, tries: int
) -> Manifest:
    first = task_requests[0]
    (namespace, key), owner = first.task, "shared" if job_template.shared else first.tuning_job[1]
    # The name fits a label. The suffix avoids objects that are still being deleted.
    name = f"{slug(owner, 16)}-{slug(job_template.role, 19)}-{key}-{suffix[:5]}"
    task = Task(namespace=namespace, report=name, work=job_template.work)
    variables = [{"name": name, "value": value} for name, value in task.variables().items()]
    (container,) = job_template.pod["containers"]
    pod = job_template.pod | {
        "serviceAccountName": name,
        "containers": [container | {"env": [*container["env"], *variables]}],
    }
    # The tuner must measure the engine's own configs, so the webhook must not mount any.
    labels = {key: value for key, value in job_template.labels.items() if key != JOB_LABEL}
    labels |= {OWNER_LABEL: owner, TASK_LABEL: key}
    annotation = JobAnnotation(
        task_requests=tuple(each.id for each in task_requests),
        tries=tries,
        gpus=job_template.gpus,
        scheduling_hash=job_template.scheduling_hash,
        request=job_template.request,
        shared=job_template.shared,
    )
    bad_input = {"containerName": container["name"], "operator": "In", "values": [BAD_INPUT]}
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "FailJob", "onExitCodes": bad_input},
    ]
    pod_metadata = {"labels": labels, "annotations": job_template.annotations}
    template = {"metadata": pod_metadata, "spec": pod}
    metadata = {
        "name": name,
        "namespace": namespace,
        "labels": labels,
        "annotations": annotation.annotations,
        "ownerReferences": owners_among(task_requests),
    }
    spec = {"backoffLimit": 2, "podFailurePolicy": {"rules": rules}, "template": template}
    return new_object("Job", metadata, spec=spec)


def build_report(batch_job: Manifest, checkpoint: str) -> Manifest:
    theirs = batch_job["metadata"]
    metadata = {key: theirs[key] for key in ("name", "namespace", "ownerReferences")}
    metadata["labels"] = {key: theirs["labels"][key] for key in (OWNER_LABEL, TASK_LABEL)}
    return new_object("ConfigMap", metadata, data={CHECKPOINT: checkpoint} if checkpoint else {})


def build_access(report: Manifest) -> list[Manifest]:
    """Return an account that may only patch the report, and is deleted with it."""
    theirs = report["metadata"]
    name, metadata = theirs["name"], {key: theirs[key] for key in ("name", "namespace", "labels")}
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": theirs["uid"]}
    metadata["ownerReferences"] = [owner]
    rule = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name]}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": name, "namespace": theirs["namespace"]}
    return [
        new_object("ServiceAccount", metadata),
        new_object("Role", metadata, rules=[rule | {"verbs": ["patch"]}]),
        new_object("RoleBinding", metadata, roleRef=role, subjects=[account]),
    ]
