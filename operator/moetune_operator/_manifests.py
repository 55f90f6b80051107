"""Builds the Jobs that plan and tune, and what lets their pods report."""

from dataclasses import dataclass

from moetune._pod.task import TASK_VARIABLE, PlanWork, Recordings, Task, TuneWork
from moetune._schema import digest
from moetune._serving import Overrides
from moetune._shape import Shape
from moetune_operator._job import TuningJob
from moetune_operator._names import (
    DEVICE_LABEL,
    GENERATION_ANNOTATION,
    GPU_RESOURCE,
    JOB_LABEL,
    TASK_LABEL,
    Manifest,
    child_name,
)
from moetune_operator._settings import Settings
from moetune_operator._spec import Device, Spec

PAYLOAD = "/opt/moetune"  # in the tuner's image
_SHARED, _MODEL, _RECORDINGS = "/mnt/moetune", "/mnt/model", "/mnt/recordings"
_RBAC = "rbac.authorization.k8s.io"
_LOCKED_DOWN = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
_PLAN_RESOURCES = {
    "requests": {"cpu": "100m", "memory": "256Mi"},
    "limits": {"cpu": "1", "memory": "512Mi"},
}


@dataclass(frozen=True)
class Blueprint:
    """A Job before it has a name. Equal blueprints do the same work."""

    role: str
    work: PlanWork | TuneWork
    pod: Manifest
    labels: dict[str, str]
    annotations: dict[str, str]
    # Anything else whose change should start the Job again.
    salt: object = None

    @property
    def key(self) -> str:
        return digest(self)


def plan_blueprint(spec: Spec, settings: Settings) -> Blueprint:
    container = _container(spec, settings.tuner_image, PAYLOAD, _PLAN_RESOURCES)
    container["imagePullPolicy"] = settings.tuner_pull_policy
    pod = _pod(spec, settings, container)
    overrides = Overrides(dtype=spec.serving.dtype, quantization=spec.serving.quantization)
    if source := spec.model.config_map_ref:
        # Optional, since the pod can then say what is missing. The kubelet would only wait.
        _mount(pod, "model", _MODEL, {"configMap": {"name": source.name, "optional": True}})
        origin = f"{source.key} in the ConfigMap {source.name}"
        work = PlanWork(model=f"{_MODEL}/{source.key}", overrides=overrides, mounted_from=origin)
    else:
        work = PlanWork(
            model=str(spec.model.name), revision=spec.model.revision, overrides=overrides
        )
    if token := spec.model.token_secret_ref:
        container["env"].append(
            {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token.manifest()}}
        )
    # A ConfigMap or a branch may have changed, so the model is read again when the tuning does.
    salt = spec.model_dump(exclude={"devices", "pod"})
    return Blueprint("plan", work, pod, spec.pod.labels, spec.pod.annotations, salt)


def tune_blueprint(
    spec: Spec, settings: Settings, device: Device, shapes: tuple[Shape, ...]
) -> Blueprint:
    amounts = spec.pod.resources.manifest() if spec.pod.resources else settings.tuner_resources
    resources = amounts | {"limits": amounts.get("limits", {}) | {GPU_RESOURCE: device.gpus}}
    payload = f"{_SHARED}/payload"
    pod = _pod(spec, settings, _container(spec, spec.engine.image, payload, resources))
    pod["nodeSelector"] = device.node_selector
    pod["tolerations"].append({"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"})
    if spec.pod.runtime_class_name:
        pod["runtimeClassName"] = spec.pod.runtime_class_name
    _mount(pod, "payload", _SHARED, {"emptyDir": {}})
    _mount(pod, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})  # Ray needs more than 64 MB.
    pod["initContainers"] = [
        {
            "name": "bring-tuner",
            "image": settings.tuner_image,
            "imagePullPolicy": settings.tuner_pull_policy,
            "command": ["cp", "-RT", "--preserve=links,timestamps", PAYLOAD, payload],
            "volumeMounts": [{"name": "payload", "mountPath": _SHARED}],
            "resources": _PLAN_RESOURCES,
            "securityContext": _LOCKED_DOWN,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
    ]
    replay = None
    if settings.replay_config_map:
        source = {"configMap": {"name": settings.replay_config_map, "optional": True}}
        _mount(pod, "recordings", _RECORDINGS, source)
        replay = Recordings(folder=_RECORDINGS, device=device.name)
    work = TuneWork(shapes=shapes, options=spec.options, replay=replay)
    labels = spec.pod.labels | {DEVICE_LABEL: device.name}
    return Blueprint(device.name, work, pod, labels, spec.pod.annotations)


def task_name(job: TuningJob, blueprint: Blueprint) -> str:
    """With the generation, so that a retry never meets its predecessor's objects being deleted."""
    return child_name(job.name, blueprint.role, job.uid, job.generation, blueprint.key)


def build_job(job: TuningJob, blueprint: Blueprint) -> Manifest:
    name = task_name(job, blueprint)
    task = Task(namespace=job.namespace, report=name, work=blueprint.work)
    # Kubernetes would expand $(NAME) in a user's text.
    variable = {"name": TASK_VARIABLE, "value": task.model_dump_json().replace("$", r"\u0024")}
    (container,) = blueprint.pod["containers"]
    pod = blueprint.pod | {
        "serviceAccountName": name,
        "containers": [container | {"env": [*container["env"], variable]}],
    }
    # The tuner must meet vLLM's own choice, not files from the webhook.
    labels = {key: value for key, value in blueprint.labels.items() if key != JOB_LABEL}
    metadata = job.child(name, labels | {TASK_LABEL: blueprint.key})
    pod_metadata = {"labels": metadata["labels"], "annotations": blueprint.annotations}
    bad_input = {"containerName": container["name"], "operator": "In", "values": [2]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata | {"annotations": {GENERATION_ANNOTATION: str(job.generation)}},
        "spec": {
            "backoffLimit": 2,
            "podFailurePolicy": {
                "rules": [
                    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
                    {"action": "FailJob", "onExitCodes": bad_input},
                ]
            },
            "template": {"metadata": pod_metadata, "spec": pod},
        },
    }


def build_report(job: TuningJob, name: str) -> Manifest:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": job.child(name)}


def build_access(job: TuningJob, name: str, report_uid: str) -> list[Manifest]:
    """An account that may patch the report and do nothing else. It is deleted with the report."""
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": report_uid}
    metadata = job.child(name) | {"ownerReferences": [owner]}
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
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": job.namespace}],
        },
    ]


def _container(spec: Spec, image: str, payload: str, resources: Manifest) -> Manifest:
    # The image may have no such user and no writable home, and torch asks for both.
    identity = {"HOME": "/tmp", "USER": "moetune", "HF_HOME": "/tmp/huggingface"}
    given = {variable.name: variable.manifest() for variable in spec.pod.env}
    defaults = {name: {"name": name, "value": value} for name, value in identity.items()}
    return {
        "name": "tuner",
        "image": image,
        "command": ["python3", f"{payload}/launch.py", "task"],
        "workingDir": "/tmp",
        "env": list((defaults | given).values()),
        "resources": resources,
        "securityContext": _LOCKED_DOWN,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [],
    }


def _pod(spec: Spec, settings: Settings, container: Manifest) -> Manifest:
    secrets = [*settings.tuner_pull_secrets, *(s.manifest() for s in spec.pod.image_pull_secrets)]
    pod = {
        "restartPolicy": "Never",
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which breaks vLLM.
        "securityContext": settings.tuner_security_context,
        "imagePullSecrets": secrets,
        "tolerations": [toleration.manifest() for toleration in spec.pod.tolerations],
        "containers": [container],
        "volumes": [],
    }
    if spec.pod.priority_class_name:
        pod["priorityClassName"] = spec.pod.priority_class_name
    _mount(pod, "tmp", "/tmp", {"emptyDir": {}})
    return pod


def _mount(pod: Manifest, name: str, path: str, source: Manifest) -> None:
    pod["volumes"].append({"name": name} | source)
    pod["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})
