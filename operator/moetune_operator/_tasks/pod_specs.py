"""Describes the pods that plan and tune."""

from collections.abc import Sequence

from moetune._base.schema import digest
from moetune._kernel.shape import Shape
from moetune._records.server import ServerWork
from moetune._records.task import PlanWork, Recordings, TuneWork
from moetune_operator._injection.init_containers import LOCKED_DOWN, PAYLOAD
from moetune_operator._kube.nodes import Node, resource_of, slices_among
from moetune_operator._resource.images import is_listed, may_move
from moetune_operator._resource.model import Claim, Hub, Model
from moetune_operator._resource.names import DEVICE_LABEL, Manifest
from moetune_operator._resource.pod import Pod
from moetune_operator._resource.spec import Device, Spec
from moetune_operator._runtime.run_store import SHARED
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.state import JobTemplate

_TUNER, _MODEL, _RECORDINGS, _CA = "/mnt/moetune", "/mnt/model", "/mnt/recordings", "/mnt/ca"

# The tuner's copy, and room for Triton's cache and Ray's logs. A pod that uses more of the node's
# disk than it has requested is the first to be evicted.
_TUNING_STORAGE = {"ephemeral-storage": "2Gi"}
_PLAN_RESOURCES = {
    "requests": {"cpu": "100m", "memory": "256Mi", "ephemeral-storage": "64Mi"},
    "limits": {"cpu": "1", "memory": "512Mi"},
}


def gpu_tolerations(spec: Spec, settings: Settings) -> list[Manifest]:
    return [*(each.manifest() for each in spec.pod.tolerations), *settings.tuner_tolerations]


def plan_template(spec: Spec, settings: Settings, model: Model, work: PlanWork) -> JobTemplate:
    """Return the Job that reads a model. `work` has all but the model's place."""
    hub = model.hub or Hub()
    proxy = hub.proxy or settings.hub.proxy
    reach = {"HF_ENDPOINT": hub.endpoint or settings.hub.endpoint}
    reach |= {"HTTPS_PROXY": proxy, "HTTP_PROXY": proxy}
    container = _container(spec, settings.tuner_image, PAYLOAD, _PLAN_RESOURCES, reach)
    container["imagePullPolicy"] = settings.tuner_pull_policy
    pod = _pod(spec, settings, container)
    place: dict[str, str | None]
    if source := model.config_map_ref:
        _mount(pod, "model", _MODEL, _config_map(source.name))
        origin = f"{source.key} in the ConfigMap {source.name}"
        place = {"model": f"{_MODEL}/{source.key}", "mounted_from": origin}
    elif claim := model.claim:
        _mount(pod, "model", _MODEL, _claim(claim))
        pod["tolerations"] = gpu_tolerations(spec, settings)  # It may be a GPU node's own disk.
        folder = claim.path.strip("/")
        origin = f"{folder or 'model'} in the claim {claim.name}"
        place = {"model": f"{_MODEL}/{folder}", "mounted_from": origin}
    else:
        if authority := hub.ca_config_map_ref:
            _mount(pod, "ca", _CA, _config_map(authority.name))
        place = {
            "model": model.name,
            "revision": model.revision,
            "authorities": settings.hub.ca_bundle,
            "authorities_file": f"{_CA}/{authority.key}" if authority else None,
        }
    if token := model.token_secret_ref:
        reference = token.manifest()
        container["env"].append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": reference}})
    labels = settings.tuner_labels | spec.pod.labels
    return JobTemplate("plan", work.model_copy(update=place), pod, labels, spec.pod.annotations)


class Tuning:
    """The tuning of a job's shapes on one device."""

    def __init__(
        self,
        spec: Spec,
        settings: Settings,
        device: Device,
        shapes: Sequence[Shape],
        server: ServerWork | None,
    ) -> None:
        self._spec, self._settings, self._device = spec, settings, device
        claim = spec.model and spec.model.claim
        self._claim = claim if claim and claim.reuse_tuned else None
        options = spec.model_copy(update={"apply": settings.consented(spec.apply)}).options
        replay = None
        if settings.replay_config_map:  # It has no backends, so apply.backend asks for none.
            asked = {"compare_backends": spec.tuning.compare_backends, "verify": spec.tuning.verify}
            asked |= {"verify_kernels": False, "decode_kernel": False}
            options = options.model_copy(update=asked)
            replay = Recordings(folder=_RECORDINGS, device=device.name)
        folder = self._claim and f"{_MODEL}/{self._claim.path.strip('/')}"
        self.work = TuneWork(
            shapes=tuple(shapes), options=options, server=server, replay=replay, model_folder=folder
        )
        self._is_trusted = is_listed(spec.engine.image, settings.trusted_images)
        # If the job cannot influence its GPU pod, others may trust the result.
        self.is_shared = self._is_trusted and spec.pod == Pod() and self._claim is None

    def scopes(self, namespace: str) -> tuple[str, ...]:
        """Return where in the bucket a job of this namespace may look for the result."""
        own = () if self.is_shared else (namespace,)
        shared = (SHARED,) if self._is_trusted else ()
        return own + shared if self._settings.s3.bucket else ()

    def request_key(self, new_digest: str | None, plugin: str) -> str:
        """Return a digest of all that a result depends on, as far as that is known without a GPU.

        Defaults are left out, so that a version of moetune with more fields tunes nothing again.
        The digest of the `plugin` counts only where that is verified.
        """
        asked = self.work.model_dump(mode="json", exclude_defaults=True)
        env = [variable.manifest() for variable in self._spec.pod.env]
        nodes = self._device.node_selector, self._device.allow_sliced
        if self._claim:
            asked["claim"] = self._claim.name
        if self.work.options.verify_kernels or self.work.options.decode_kernel:
            asked["plugin"] = plugin
        return digest(self._spec.engine.image, new_digest, nodes, asked, env, length=32)

    def template(self, request: str, nodes: Sequence[Node], secrets: Sequence[str]) -> JobTemplate:
        """`secrets` are those with which the server pulls its image."""
        spec, settings, device, work = self._spec, self._settings, self._device, self.work
        shared, gpus = self.is_shared, min(device.gpus, settings.max_gpus)
        amounts = spec.pod.resources.manifest() if spec.pod.resources else settings.tuner_resources
        limits = amounts.get("limits", {}) | {resource_of(device, nodes): gpus}
        payload = f"{_TUNER}/payload"
        # With only a limit, Kubernetes requests as much as that.
        storage = {} if limits.keys() & _TUNING_STORAGE.keys() else _TUNING_STORAGE
        resources = {"requests": storage | amounts.get("requests", {}), "limits": limits}
        variables = work.server.variables if work.server else {}
        container = _container(spec, spec.engine.image, payload, resources, variables)
        pod = _pod(spec, settings, container)
        pull_policy = spec.engine.pull_policy
        if shared:
            pull_policy = "Always" if may_move(spec.engine.image) else "IfNotPresent"
        else:
            pod["imagePullSecrets"] += [{"name": name} for name in secrets]
        container |= {"imagePullPolicy": pull_policy} if pull_policy else {}
        pod["nodeSelector"] = device.node_selector
        pod["tolerations"] = gpu_tolerations(spec, settings)
        if slices := slices_among(device, nodes):
            avoid = [{"key": key, "operator": "NotIn", "values": [value]} for key, value in slices]
            terms = {"nodeSelectorTerms": [{"matchExpressions": avoid}]}
            pod["affinity"] = {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
            }
        if spec.pod.runtime_class_name:
            pod["runtimeClassName"] = spec.pod.runtime_class_name
        _mount(pod, "payload", _TUNER, {"emptyDir": {}})
        # Ray needs more than 64 MB there.
        _mount(pod, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
        pod["initContainers"] = [
            {
                "name": "bring-tuner",
                "image": settings.tuner_image,
                "imagePullPolicy": settings.tuner_pull_policy,
                "command": ["cp", "-RT", "--preserve=links,timestamps", PAYLOAD, payload],
                "volumeMounts": [{"name": "payload", "mountPath": _TUNER}],
                "resources": _PLAN_RESOURCES,
                "securityContext": LOCKED_DOWN,
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }
        ]
        if self._claim:
            _mount(pod, "model", _MODEL, _claim(self._claim))
        if work.replay:
            _mount(pod, "recordings", _RECORDINGS, _config_map(settings.replay_config_map))
        labels = settings.tuner_labels | spec.pod.labels | {DEVICE_LABEL: device.name}
        return JobTemplate(
            device.name, work, pod, labels, spec.pod.annotations, gpus, request, shared
        )


def _container(
    spec: Spec, image: str, payload: str, resources: Manifest, variables: dict[str, str]
) -> Manifest:
    # The image may have no such user and no writable home, and torch asks for both.
    identity = {"HOME": "/tmp", "USER": "moetune", "HF_HOME": "/tmp/huggingface"}
    defaults = {
        name: {"name": name, "value": value.replace("$", "$$")}
        for name, value in (identity | variables).items()
        if value
    }
    given = {variable.name: variable.manifest() for variable in spec.pod.env}
    return {
        "name": "tuner",
        "image": image,
        "command": ["python3", f"{payload}/launch.py", "task"],
        "workingDir": "/tmp",
        "env": list((defaults | given).values()),
        "resources": resources,
        "securityContext": LOCKED_DOWN,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [],
    }


def _pod(spec: Spec, settings: Settings, container: Manifest) -> Manifest:
    secrets = [*settings.tuner_pull_secrets, *(s.manifest() for s in spec.pod.image_pull_secrets)]
    pod = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": settings.tuner_deadline_seconds,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which breaks vLLM.
        "securityContext": settings.tuner_security_context,
        "imagePullSecrets": secrets,
        "tolerations": [toleration.manifest() for toleration in spec.pod.tolerations],
        "containers": [container],
        "volumes": [],
    }
    if priority := spec.pod.priority_class_name or settings.tuner_priority_class:
        pod["priorityClassName"] = priority
    _mount(pod, "tmp", "/tmp", {"emptyDir": {}})
    return pod


def _claim(claim: Claim) -> Manifest:
    return {"persistentVolumeClaim": {"claimName": claim.name, "readOnly": True}}


def _config_map(name: str) -> Manifest:
    """Return an optional volume, so that the pod starts and can say what is missing."""
    return {"configMap": {"name": name, "optional": True}}


def _mount(pod: Manifest, name: str, path: str, source: Manifest) -> None:
    pod["volumes"].append({"name": name} | source)
    pod["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})
