"""Decides whether a device's run comes from a record, a pin or a task. It has no side effects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from moetune._records.task import TuneWork
from moetune_operator._jobs.actions import JobAction, LookUp, Observation, SaveRun, Upload
from moetune_operator._jobs.observe.run_records import Run, SavedRun, build_record, plugins
from moetune_operator._jobs.tune.plans import JobPlan
from moetune_operator._jobs.tune.target import Target
from moetune_operator._jobs.tune.task_requests import UNANSWERED, TaskRequests
from moetune_operator._kube.nodes import sliced
from moetune_operator._resource.images import is_listed, may_move
from moetune_operator._resource.spec import Device, Spec
from moetune_operator._runtime.actions import PENDING, ActionPlan, one_line
from moetune_operator._runtime.run_store import SHARED
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks import pod_specs
from moetune_operator._tasks.attempt import is_usable
from moetune_operator._tasks.state import SUCCEEDED, TaskState


@dataclass(frozen=True)
class DeviceOutcome:
    name: str
    state: TaskState
    saved: SavedRun | None = None
    job_namespace: str | None = None
    earlier: Sequence[Run] = ()


class RunSelection:
    """Finds each device's run, and requests a task for each that is missing."""

    def __init__(
        self,
        seen: Observation,
        settings: Settings,
        action_plan: ActionPlan[JobAction],
        target: Target,
        runs: Sequence[SavedRun],
        requests: TaskRequests,
    ) -> None:
        self._seen, self._job, self._settings = seen, seen.job, settings
        self._action_plan = action_plan
        self._target, self._spec, self._runs = target, target.spec, runs
        self._requests = requests

    def device(self, device: Device, plan: JobPlan) -> DeviceOutcome:
        spec = self._spec
        work, request, own = self._request(device, plan, plugins()[0])
        note = ""
        if pin := spec.pin.get(device.name):
            pinned = next((saved for saved in own if saved.run.id.startswith(pin)), None)
            if pinned is None:
                return DeviceOutcome(device.name, self._find_pin(device, pin, work, request))
            if pinned.run.images[0] == spec.engine.image:
                return self._pinned(pinned, work, request)
            note = f"The pin holds only for pods of {pinned.run.images[0]}."
        if current := self._current_of(device, plan):
            outcome = self._finished(current)
        else:
            forced = spec.retune and not (own and own[0].run.retune == spec.retune)
            outcome = self._request_run(
                device, work, request, reuse=spec.tuning.reuse and not forced
            )
        return replace(outcome, state=replace(outcome.state, note=note or outcome.state.note))

    def has_run(self, device: Device, plan: JobPlan) -> bool:
        return self._current_of(device, plan) is not None

    def _current_of(self, device: Device, plan: JobPlan) -> SavedRun | None:
        found = (self._request(device, plan, plugin) for plugin in plugins())
        return next(filter(None, (self._current(own, request) for _, request, own in found)), None)

    def _request(
        self, device: Device, plan: JobPlan, plugin: str
    ) -> tuple[TuneWork, str, list[SavedRun]]:
        """Return the work, its request key, and all the runs that the device has had."""
        work = pod_specs.tune_work(self._spec, self._settings, device, plan.shapes, plan.server)
        request = pod_specs.request_key(self._spec, device, work, self._target.new_digest, plugin)
        return work, request, [saved for saved in self._runs if saved.run.device == device.name]

    def _current(self, own: Sequence[SavedRun], request: str) -> SavedRun | None:
        spec = self._spec
        same_image = [saved for saved in own if saved.run.images[0] == spec.engine.image]
        # Under a moving tag, a run from before the last edit may be of another engine.
        candidates = same_image[:1] if may_move(spec.engine.image) else same_image
        saved = next((saved for saved in candidates if saved.run.request == request), None)
        if saved is None or (saved.run.reused and not spec.tuning.reuse):
            return None
        return saved if spec.retune in (None, "", saved.run.retune) else None

    def _request_run(
        self, device: Device, work: TuneWork, request: str, *, reuse: bool
    ) -> DeviceOutcome:
        spec, nodes = self._spec, list(self._seen.nodes.values())
        matching = [node for node in nodes if node.matches(device)]
        slices = [node.slicing for node in matching if node.slicing]
        if slices and len(slices) == len(matching) and not device.allow_sliced:
            message = f"It is left out: {sliced(slices[0])}. Set allowSliced to tune it anyway."
            return DeviceOutcome(device.name, TaskState("Blocked", "SlicedGpu", message))
        job_template = pod_specs.tune_template(
            spec, self._settings, device, work, request, matching, self._target.pull_secrets
        )
        # The chart's values are left out, so that an upgrade leaves a running Job alone.
        identity = request, device.gpus, device.resource, _pod_of(spec), job_template.shared
        reuse = reuse and not may_move(spec.engine.image)
        state = self._requests.ask(identity, job_template, allow_reuse=reuse, scopes=self._scopes())
        if state.result:
            state = self._save_run(state, device, request, shared=job_template.shared)
        elif not matching and state.reason in ("Starting", "Queued", "Unschedulable"):
            # The Job stays, since its pending pod is what makes an autoscaler add such a node.
            selector = ", ".join(f"{key}={value}" for key, value in device.node_selector.items())
            message = one_line(f"No node matches {selector}.")
            state = TaskState("Blocked", "NoMatchingNode", message, batch_job=state.batch_job)
        return DeviceOutcome(
            device.name, state, None, self._job_namespace(state.batch_job, job_template.shared)
        )

    def _scopes(self) -> tuple[str, ...]:
        spec, settings = self._spec, self._settings
        if not settings.s3.bucket:
            return ()
        own = () if pod_specs.is_shared(spec, settings) else (self._job.namespace,)
        return (*own, SHARED) if is_listed(spec.engine.image, settings.trusted_images) else own

    def _find_pin(self, device: Device, pin: str, work: TuneWork, request: str) -> TaskState:
        """Look for a pinned run in the bucket, as after the job was deleted and reapplied."""
        error = None
        if self._scopes() and request + pin not in self._seen.stored:
            error = self._action_plan.add(LookUp(f"look up {pin}", self._scopes(), request, pin))
            if error in (None, PENDING):
                self._requests.is_answered = False
                return UNANSWERED
        for each in self._seen.stored.get(request + pin, ()):
            if each.result.run.startswith(pin) and is_usable(each.result, work):
                found = replace(SUCCEEDED, result=each.result, address=each.address, reused=True)
                return self._save_run(found, device, request, shared=False, newest=False)
        message = f"There is no run {pin} to pin. {error or 'See earlierRuns in the status.'}"
        return TaskState("Failed", "PinRefused", message)

    def _pinned(self, saved: SavedRun, work: TuneWork, request: str) -> DeviceOutcome:
        result = saved.run.result
        shapes = tuple(part.shape for part in result.shapes)
        is_alike = (shapes, result.options.engine) == (work.shapes, work.options.engine)
        if not is_alike and saved.run.request != request:
            message = f"The pinned run {saved.run.id} is for other shapes than the job's."
            return DeviceOutcome(saved.run.device, TaskState("Failed", "PinRefused", message))
        outcome = self._finished(saved)
        return replace(outcome, state=replace(outcome.state, note=f"Pinned to {saved.run.id}."))

    def _save_run(
        self, state: TaskState, device: Device, request: str, *, shared: bool, newest: bool = True
    ) -> TaskState:
        assert state.result is not None
        serials = [0, *(saved.run.serial for saved in self._runs)]
        run = Run(
            device=device.name,
            images=(self._spec.engine.image, *self._spec.engine.aliases),
            request=request,
            generation=self._job.generation,
            result=state.result,
            reused=state.reused,
            serial=max(serials) + 1 if newest else min(serials) - 1,
            retune=self._spec.retune,
            image_digest=state.image_digest,
            job=None if state.reused else state.batch_job,
            shared=shared,
            servers=self._target.set_ups if state.result.options.verify else (),
        )
        while run.name(self._job) in self._seen.config_maps:  # An unreadable record has the name.
            run = run.model_copy(update={"serial": run.serial + (1 if newest else -1)})
        record = build_record(self._job, run, state.address)
        if error := self._action_plan.add(
            SaveRun(f"save the run of {device.name}", record, run.reused)
        ):
            message = f"Cannot keep the result: {error}"
            return TaskState("Blocked", "PublishFailed", message, 99, state.batch_job)
        return TaskState("Running", "Publishing", "publishing", 99, state.batch_job)

    def _finished(self, saved: SavedRun) -> DeviceOutcome:
        run, state = saved.run, replace(SUCCEEDED, batch_job=saved.run.job)
        to_upload = bool(self._settings.s3.bucket) and saved.address is None
        upload = self._requests.retain_job(run.job, shared=run.shared, wants_address=to_upload)
        if to_upload:
            state = self._upload(run, upload or SUCCEEDED)
        return DeviceOutcome(run.device, state, saved, self._job_namespace(run.job, run.shared))

    def _upload(self, run: Run, by_task: TaskState) -> TaskState:
        """Upload a published run, unless its task does. Only a task may store it as shared."""
        state = TaskState("Running", "Publishing", "uploading", 99, run.job)
        if by_task.uploading:
            return state
        address = by_task.address if f"/{run.id}/" in str(by_task.address) else None
        error = self._action_plan.add(Upload(f"upload the run of {run.device}", run, address))
        if error in (None, PENDING):
            return state
        message = f"Published, but not yet uploaded. {error}"
        return TaskState("Blocked", "UploadFailed", message, 99, run.job)

    def _job_namespace(self, name: str | None, shared: bool) -> str | None:
        return self._settings.namespace if name and shared else None


def _pod_of(spec: Spec) -> object:
    return spec.pod.model_dump(exclude_defaults=True)
