"""The second step of a decision: finds a run, or asks for one, for each device and image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.tune.devices import choose_devices, no_gpu_node
from moetune_operator._jobs.tune.follow import next_images
from moetune_operator._jobs.tune.plans import JobPlan
from moetune_operator._jobs.tune.run_selection import DeviceOutcome, RunSelection
from moetune_operator._jobs.tune.target import Target
from moetune_operator._resource.spec import Device
from moetune_operator._resource.status import DeviceStatus
from moetune_operator._runtime.actions import one_line
from moetune_operator._tasks.state import TaskState

_EARLIER_RUNS = 3  # kept for each device, so that users can pin them


@dataclass(frozen=True)
class Outcomes:
    devices: Sequence[Device]
    current: Sequence[DeviceOutcome]
    ahead: dict[str, list[DeviceOutcome]]  # by next image
    blocker: TaskState | None

    @property
    def every(self) -> list[DeviceOutcome]:
        return [each for image in (self.current, *self.ahead.values()) for each in image]

    @property
    def runs(self) -> list[Run]:
        return [each.run for each in self.every if each.run]


def find_outcomes(draft: Draft, target: Target, plan: JobPlan | TaskState) -> Outcomes:
    if isinstance(plan, TaskState):
        devices, before = choose_devices(draft, target, lambda device: True), draft.job.status
        blocker: TaskState | None = plan
        current = [_waiting(draft, plan, device, before.devices) for device in devices]
        ahead = {
            each.image: [_waiting(draft, plan, device, each.devices) for device in devices]
            for each in (*(before.next_images or ()), *(before.other_images or ()))
        }
    else:
        select = partial(RunSelection, draft, plan)
        devices = choose_devices(draft, target, lambda each: bool(select(target, each).current()))
        blocker = _bad_pin(draft, devices) if devices else no_gpu_node(draft.status)
        current = [select(target, device).outcome() for device in devices]
        ahead = {
            image: [select(target.with_image(image), device).outcome() for device in devices]
            for image in next_images(draft)
        }
    current = [_with_earlier(draft, each, list(ahead)) for each in current]
    return Outcomes(devices, current, ahead, blocker)


def _waiting(
    draft: Draft, plan: TaskState, device: Device, known: Sequence[DeviceStatus]
) -> DeviceOutcome:
    """Return the outcome while the model or image is unknown, and retain any running Job."""
    state = TaskState("Pending", "Planning", "Waiting for the model's shape and the image.")
    before = next((each for each in known if each.name == device.name), None)
    if before is None or plan.phase in ("Failed", "Suspended") or draft.spec.suspend:
        return DeviceOutcome(device.name, state)
    draft.requests.retain_job(before.job, shared=before.job_namespace is not None)
    state = replace(state, batch_job=before.job)
    return DeviceOutcome(device.name, state, None, before.job_namespace)


def _bad_pin(draft: Draft, devices: Sequence[Device]) -> TaskState | None:
    names = [device.name for device in devices]
    if unknown := sorted(draft.spec.pin.keys() - {*names, *(run.device for run in draft.runs)}):
        message = f"spec.pin names {unknown[0][:63]}, but the devices are {', '.join(names)}."
        return TaskState("Failed", "PinRefused", one_line(message))
    return None


def _with_earlier(draft: Draft, outcome: DeviceOutcome, ahead: Sequence[str]) -> DeviceOutcome:
    current = outcome.run and outcome.run.id
    runs = {run.id: run for run in reversed(draft.runs) if run.device == outcome.name}
    others = (run for name, run in runs.items() if name != current and run.images[0] not in ahead)
    return replace(outcome, earlier=sorted(others, key=lambda run: -run.serial)[:_EARLIER_RUNS])
