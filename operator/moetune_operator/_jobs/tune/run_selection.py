"""Decides whether a device's run comes from a record, a pin or a task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from moetune_operator._injection.inject import annotations_of
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.run_records import Run, plugins
from moetune_operator._jobs.tune.plans import JobPlan
from moetune_operator._jobs.tune.target import Target
from moetune_operator._kube.nodes import sliced
from moetune_operator._resource.images import may_move
from moetune_operator._resource.names import ADDRESS_ANNOTATION
from moetune_operator._resource.spec import Device
from moetune_operator._runtime.actions import PENDING, one_line
from moetune_operator._tasks.attempt import first_usable
from moetune_operator._tasks.pod_specs import Tuning
from moetune_operator._tasks.requests import UNANSWERED
from moetune_operator._tasks.state import SUCCEEDED, TaskState


@dataclass(frozen=True)
class DeviceOutcome:
    name: str
    state: TaskState
    run: Run | None = None
    job_namespace: str | None = None
    earlier: Sequence[Run] = ()


class RunSelection:
    """Finds one device's run for one image, or requests a task for it."""

    def __init__(self, draft: Draft, plan: JobPlan, target: Target, device: Device) -> None:
        self._draft, self._client, self._settings = draft, draft.client, draft.settings
        self._requests, self._device = draft.requests, device
        self._target, self._spec = target, target.spec
        self._own = [run for run in draft.runs if run.device == device.name]
        self._tuning = Tuning(target.spec, draft.settings, device, plan.shapes, plan.server)
        self._work, self._scopes = self._tuning.work, self._tuning.scopes(draft.job.namespace)
        # A run for any source of the plugin will do. A new one is for the first.
        self._request_keys = [self._tuning.request_key(target.new_digest, p) for p in plugins()]
        self._request = self._request_keys[0]

    def outcome(self) -> DeviceOutcome:
        note = ""
        if pin := self._spec.pin.get(self._device.name):
            pinned = next((run for run in self._own if run.id.startswith(pin)), None)
            if pinned is None:
                return DeviceOutcome(self._device.name, self._find_pin(pin))
            if pinned.images[0] == self._spec.engine.image:
                return self._pinned(pinned)
            note = f"The pin holds only for pods of {pinned.images[0]}."
        outcome = self._finished(run) if (run := self.current()) else self._request_run()
        return replace(outcome, state=replace(outcome.state, note=note or outcome.state.note))

    def current(self) -> Run | None:
        """Return the run that the spec asks for, if the job has its record."""
        spec = self._spec
        same_image = [run for run in self._own if run.images[0] == spec.engine.image]
        # Under a moving tag, a run from before the last edit may be of another engine.
        candidates = same_image[:1] if may_move(spec.engine.image) else same_image
        for request in self._request_keys:
            run = next((run for run in candidates if run.request == request), None)
            if run is None or (run.reused and not spec.tuning.reuse):
                continue
            if spec.retune in (None, "", run.retune):
                return run
        return None

    def _request_run(self) -> DeviceOutcome:
        spec, device, request = self._spec, self._device, self._request
        matching = [node for node in self._draft.seen.nodes.values() if node.matches(device)]
        slices = [node.slicing for node in matching if node.slicing]
        if slices and len(slices) == len(matching) and not device.allow_sliced:
            message = f"It is left out: {sliced(slices[0])}. Set allowSliced to tune it anyway."
            return DeviceOutcome(device.name, TaskState("Blocked", "SlicedGpu", message))
        job_template = self._tuning.template(request, matching, self._target.pull_secrets)
        pod, shared = spec.pod.model_dump(exclude_defaults=True), job_template.shared
        # The chart's values are left out, so that an upgrade leaves a running Job alone.
        identity = request, device.gpus, device.resource, pod, shared
        forced = spec.retune and not (self._own and self._own[0].retune == spec.retune)
        reuse = spec.tuning.reuse and not (forced or may_move(spec.engine.image))
        state = self._requests.ask(identity, job_template, allow_reuse=reuse, scopes=self._scopes)
        if state.result:
            state = self._save_run(state, shared=shared)
        elif not matching and state.reason in ("Starting", "Queued", "Unschedulable"):
            # The Job stays, since its pending pod is what makes an autoscaler add such a node.
            selector = ", ".join(f"{key}={value}" for key, value in device.node_selector.items())
            message = one_line(f"No node matches {selector}.")
            state = TaskState("Blocked", "NoMatchingNode", message, batch_job=state.batch_job)
        return DeviceOutcome(device.name, state, None, self._job_namespace(state.batch_job, shared))

    def _find_pin(self, pin: str) -> TaskState:
        """Look for a pinned run in the bucket, as after the job was deleted and reapplied."""
        key, asked = f"look up {pin} of {self._request}", (self._scopes, self._request, pin)
        stored = self._draft.plan.ask(key, self._client.look_up, *asked) if self._scopes else []
        if stored == PENDING:
            self._requests.is_answered = False
            return UNANSWERED
        if isinstance(stored, str):
            return TaskState("Failed", "PinRefused", f"There is no run {pin} to pin. {stored}")
        if found := first_usable((s for s in stored if s.result.run.startswith(pin)), self._work):
            return self._save_run(found, shared=False, newest=False)
        message = f"There is no run {pin} to pin. See earlierRuns in the status."
        return TaskState("Failed", "PinRefused", message)

    def _pinned(self, run: Run) -> DeviceOutcome:
        shapes, work = tuple(part.shape for part in run.result.shapes), self._work
        is_alike = (shapes, run.result.options.engine) == (work.shapes, work.options.engine)
        if not is_alike and run.request != self._request:
            message = f"The pinned run {run.id} is for other shapes than the job's."
            return DeviceOutcome(run.device, TaskState("Failed", "PinRefused", message))
        outcome = self._finished(run)
        return replace(outcome, state=replace(outcome.state, note=f"Pinned to {run.id}."))

    def _save_run(self, state: TaskState, *, shared: bool, newest: bool = True) -> TaskState:
        assert state.result is not None
        job, serials = self._draft.job, [0, *(run.serial for run in self._draft.runs)]
        run = Run(
            device=self._device.name,
            images=(self._spec.engine.image, *self._spec.engine.aliases),
            request=self._request,
            generation=job.generation,
            result=state.result,
            reused=state.reused,
            serial=max(serials) + 1 if newest else min(serials) - 1,
            retune=self._spec.retune,
            image_digest=state.image_digest,
            job=None if state.reused else state.batch_job,
            shared=shared,
            servers=self._target.set_ups if state.result.options.verify else (),
        )
        while run.name(job) in self._client.config_maps:  # An unreadable record has the name.
            run = run.model_copy(update={"serial": run.serial + (1 if newest else -1)})
        key = f"save the run of {run.device}"
        if error := self._draft.plan.add(key, self._client.save, run, state.address):
            message = f"Cannot keep the result: {error}"
            return TaskState("Blocked", "PublishFailed", message, 99, state.batch_job)
        return TaskState("Running", "Publishing", "publishing", 99, state.batch_job)

    def _finished(self, run: Run) -> DeviceOutcome:
        record = self._client.config_maps[run.name(self._draft.job)]
        address = annotations_of(record).get(ADDRESS_ANNOTATION)
        state = replace(SUCCEEDED, batch_job=run.job, address=address)
        to_upload = bool(self._settings.s3.bucket) and address is None
        upload = self._requests.retain_job(run.job, shared=run.shared, wants_address=to_upload)
        if to_upload:
            state = self._upload(run, upload or SUCCEEDED)
        return DeviceOutcome(run.device, state, run, self._job_namespace(run.job, run.shared))

    def _upload(self, run: Run, by_task: TaskState) -> TaskState:
        """Upload a published run, unless its task does. Only a task may store it as shared."""
        state = TaskState("Running", "Publishing", "uploading", 99, run.job)
        if by_task.uploading:
            return state
        address = by_task.address if f"/{run.id}/" in str(by_task.address) else None
        key = f"upload the run of {run.device}"
        error = self._draft.plan.add(key, self._client.upload, run, address)
        if error in (None, PENDING):
            return state
        message = f"Published, but not yet uploaded. {error}"
        return TaskState("Blocked", "UploadFailed", message, 99, run.job)

    def _job_namespace(self, name: str | None, shared: bool) -> str | None:
        return self._settings.namespace if name and shared else None
