"""From what is observed to what should be done and reported. Pure: it reads and writes nothing.

No state is kept between calls, so the operator can be stopped at any point. Each action changes
what is observed next, and the status is right once no action is left.
"""

from dataclasses import dataclass, replace

from pydantic import ValidationError

from moetune._errors import MoetuneError
from moetune._layer import Layer, shard
from moetune._pod.task import LAYERS, TuneWork
from moetune._result import Result
from moetune._schema import explain
from moetune._shape import Shape
from moetune_operator._actions import (
    Action,
    Delete,
    Keep,
    LookUp,
    Observation,
    Publish,
    Start,
    Upload,
)
from moetune_operator._devices import GPU_LABELS, discover
from moetune_operator._images import may_move
from moetune_operator._manifests import (
    Blueprint,
    build_job,
    plan_blueprint,
    task_name,
    tune_blueprint,
)
from moetune_operator._names import GENERATION_ANNOTATION, GPU_RESOURCE, TASK_LABEL, published_name
from moetune_operator._publish import build_published, publication, served_runs
from moetune_operator._runs import (
    KeptRun,
    Run,
    build_record,
    first_usable,
    read_record,
    request_key,
    validate,
)
from moetune_operator._settings import Settings
from moetune_operator._spec import Device, Spec
from moetune_operator._status import Status
from moetune_operator._summary import DeviceOutcome, summarise
from moetune_operator._tasks import TaskState, has_failed, one_line, task_state

_PUBLISH = "publish"
_NO_GPU = (
    f"No GPU node was found: none has both {GPU_RESOURCE} and a label such as {GPU_LABELS[0]} "
    "for a whole GPU. Add one, or set spec.devices."
)


@dataclass(frozen=True)
class Decision:
    actions: list[Action]
    status: Status


def decide(seen: Observation, settings: Settings) -> Decision:
    try:
        spec = Spec.model_validate(seen.job.raw_spec)
    except ValidationError as error:
        problem = TaskState("Failed", "InvalidSpec", one_line(f"spec.{explain(error)}"))
        return Decision([], summarise(seen.job, problem, [], seen.now))
    return _Decider(seen, spec, settings).decide()


class _Decider:
    """Gathers the actions of one decision."""

    def __init__(self, seen: Observation, spec: Spec, settings: Settings) -> None:
        self._seen, self._job, self._spec, self._settings = seen, seen.job, spec, settings
        records = {name: read_record(seen.job, body) for name, body in seen.config_maps.items()}
        self._runs = {name: kept for name, kept in records.items() if kept}
        self._actions: list[Action] = []
        self._wanted = {published_name(seen.job.name)}  # names of Jobs and ConfigMaps
        self._requests: set[str] = set()

    def decide(self) -> Decision:
        devices = self._spec.devices or discover(self._seen.nodes)
        shapes = self._shapes()
        if isinstance(shapes, TaskState):
            obstacle: TaskState | None = shapes
            waiting = TaskState("Pending", "Planning", "Waiting for the model's shape.")
            outcomes = [DeviceOutcome(device.name, waiting) for device in devices]
        else:
            obstacle = None if devices else TaskState("Blocked", "NoGpuNode", _NO_GPU)
            outcomes = [self._device(device, shapes) for device in devices]
        status = self._job.status.model_copy(update={"model": str(self._spec.model)})
        status = self._publish(status)
        if fault := self._seen.faults.get(_PUBLISH):
            obstacle = TaskState("Blocked", "PublishFailed", f"Cannot publish the files: {fault}")
        self._clean_up(planned=not isinstance(shapes, TaskState) or shapes.phase == "Failed")
        job = replace(self._job, status=status)
        return Decision(self._actions, summarise(job, obstacle, outcomes, self._seen.now))

    def _shapes(self) -> tuple[Shape, ...] | TaskState:
        """The shapes to tune, or why they are not known."""
        layers: list[Layer] = [self._spec.model.shape] if self._spec.model.shape else []
        if not layers:
            state = self._task(plan_blueprint(self._spec, self._settings))
            if state.phase in ("Pending", "Running"):
                return replace(state, reason="Planning", message="Reading the model's config.")
            if state.phase != "Succeeded":
                return replace(state, reason="PlanFailed") if state.phase == "Failed" else state
            try:
                layers = LAYERS.validate_json(state.output)
            except ValidationError as error:
                message = one_line(f"The plan was refused: {explain(error)}.")
                return TaskState("Failed", "PlanFailed", message)
        try:
            shapes = tuple(shard(layers, self._spec.parallelism))
            self._spec.options.check(shapes)
        except MoetuneError as error:
            return TaskState("Failed", "PlanFailed", str(error))
        return shapes

    def _device(self, device: Device, shapes: tuple[Shape, ...]) -> DeviceOutcome:
        blueprint = tune_blueprint(self._spec, self._settings, device, shapes)
        work = blueprint.work
        assert isinstance(work, TuneWork)
        request = request_key(self._spec, device, work)
        self._requests.add(request)
        batch_job = self._current_job(blueprint)
        for name, kept in self._runs.items():
            allowed = self._spec.tuning.reuse or not kept.run.reused
            if allowed and (kept.run.device, kept.run.request) == (device.name, request):
                return self._finished(name, kept, batch_job)
        if not batch_job and (reused := self._reuse(device, work, request)):
            return DeviceOutcome(device.name, reused)
        state = self._task(blueprint)
        if state.phase == "Succeeded":
            state = self._accept(state, device, work, request)
        elif state.phase != "Failed" and not any(n.matches(device) for n in self._seen.nodes):
            # The Job stays, since its pending pod is what makes an autoscaler add such a node.
            selector = ", ".join(f"{key}={value}" for key, value in device.node_selector.items())
            message = one_line(f"No node matches {selector}.")
            state = TaskState("Blocked", "NoMatchingNode", message, job=state.job)
        return DeviceOutcome(device.name, state)

    def _reuse(self, device: Device, work: TuneWork, request: str) -> TaskState | None:
        """None if the device must be tuned. A bucket that fails is no reason to wait."""
        wanted = self._spec.tuning.reuse and self._settings.s3.bucket
        # Under a moving tag, yesterday's run may be of another engine.
        if not wanted or may_move(self._spec.engine.image):
            return None
        if request not in self._seen.stored:
            failed = self._attempt(LookUp(f"look up {request}", request))
            return None if failed else TaskState("Pending", "Starting", "Looking in the bucket.")
        result = first_usable(self._seen.stored[request], work)
        return self._keep(result, device, request, None) if result else None

    def _task(self, blueprint: Blueprint) -> TaskState:
        """The state of the Job that does this work, which is started if there is none."""
        if name := self._current_job(blueprint):
            batch_job = next(j for j in self._seen.batch_jobs if j["metadata"]["name"] == name)
            report = self._seen.config_maps.get(name, {}).get("data", {})
            return task_state(batch_job, self._seen.pods, report)
        name = task_name(self._job, blueprint)
        self._wanted.add(name)
        if fault := self._attempt(Start(f"start {name}", build_job(self._job, blueprint))):
            return TaskState("Blocked", "JobRefused", f"Cannot create the Job: {fault}")
        return TaskState("Pending", "Starting", "Waiting for the pod to start.", job=name)

    def _current_job(self, blueprint: Blueprint) -> str | None:
        for batch_job in self._seen.batch_jobs:
            metadata = batch_job["metadata"]
            generation = metadata.get("annotations", {}).get(GENERATION_ANNOTATION)
            # Any edit of the spec gives a failed Job another try.
            retry = has_failed(batch_job) and generation != str(self._job.generation)
            if metadata["labels"].get(TASK_LABEL) == blueprint.key and not retry:
                self._wanted.add(metadata["name"])
                return str(metadata["name"])
        return None

    def _accept(self, state: TaskState, device: Device, work: TuneWork, request: str) -> TaskState:
        try:
            result = validate(state.output, work)
        except MoetuneError as error:
            message = one_line(f"The result was refused: {error}.")
            return TaskState("Failed", "ResultRefused", message, job=state.job)
        return self._keep(result, device, request, state.job)

    def _keep(
        self, result: Result, device: Device, request: str, batch_job: str | None
    ) -> TaskState:
        run = Run(
            device=device.name,
            images=(self._spec.engine.image, *self._spec.engine.aliases),
            request=request,
            generation=self._job.generation,
            result=result,
            reused=batch_job is None,
        )
        record = build_record(self._job, run)
        if fault := self._attempt(Keep(f"keep {run.name(self._job)}", record)):
            return TaskState("Blocked", "PublishFailed", f"Cannot keep the result: {fault}")
        return TaskState("Running", "Publishing", "publishing", 99, batch_job)

    def _finished(self, name: str, kept: KeptRun, batch_job: str | None) -> DeviceOutcome:
        state = TaskState("Succeeded", "Succeeded", "", 100, batch_job)
        if self._settings.s3.bucket and kept.address is None:
            state = TaskState("Running", "Publishing", "uploading", 99, batch_job)
            if fault := self._attempt(Upload(f"upload {name}", kept.run)):
                message = f"Published, but not yet uploaded. {fault}"
                state = TaskState("Blocked", "UploadFailed", message, 99, batch_job)
        return DeviceOutcome(kept.run.device, state, kept)

    def _publish(self, status: Status) -> Status:
        """The status names only files that are in the ConfigMap, since the webhook goes by it."""
        runs = served_runs((k.run for k in self._runs.values()), self._spec, self._requests)
        self._wanted.update(run.name(self._job) for run in runs)
        name = published_name(self._job.name)
        present = self._seen.config_maps.get(name)
        if not runs and present is None:
            return status.model_copy(update={"config_map": None, "mounts": ()})
        wanted = publication(runs, self._spec)
        if present is None or present.get("data", {}) != wanted.data:
            self._attempt(Publish(_PUBLISH, build_published(self._job, wanted.data)))
            return status
        return status.model_copy(update={"config_map": name, "mounts": wanted.mounts})

    def _clean_up(self, *, planned: bool) -> None:
        # While the model is read again, a running Job may turn out to be still wanted.
        if not planned or self._seen.faults.get(_PUBLISH):
            return
        names = {
            "Job": [batch_job["metadata"]["name"] for batch_job in self._seen.batch_jobs],
            "ConfigMap": list(self._seen.config_maps),
        }
        for kind, present in names.items():
            for name in sorted(set(present) - self._wanted):
                self._attempt(Delete(f"delete {kind} {name}", kind, name))

    def _attempt(self, action: Action) -> str | None:
        """Decide on an action, unless it has just failed: then say why."""
        fault = self._seen.faults.get(action.key)
        if fault is None:
            self._actions.append(action)
        return fault
