"""The second step of a decision: finds a run, or asks for one, for each device and image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.tune.devices import Devices, choose_devices
from moetune_operator._jobs.tune.follow import next_images
from moetune_operator._jobs.tune.plans import JobPlan
from moetune_operator._jobs.tune.run_selection import DeviceOutcome, RunSelection
from moetune_operator._jobs.tune.target import Target
from moetune_operator._jobs.tune.task_requests import TaskRequests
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


def find_outcomes(
    draft: Draft, target: Target, plan: JobPlan | TaskState, requests: TaskRequests
) -> Outcomes:
    def selection(target: Target) -> RunSelection:
        runs = draft.records.runs
        return RunSelection(draft.seen, draft.settings, draft.plan, target, runs, requests)

    if isinstance(plan, TaskState):
        devices, before = _devices(draft, target, lambda device: True), draft.job.status
        waiting = partial(
            _waiting, requests, plan.phase in ("Failed", "Suspended") or draft.spec.suspend
        )
        blocker: TaskState | None = plan
        current = [waiting(device, before.devices) for device in devices.tuned]
        ahead = {
            each.image: [waiting(device, each.devices) for device in devices.tuned]
            for each in (*(before.next_images or ()), *(before.other_images or ()))
        }
    else:
        devices = _devices(draft, target, partial(selection(target).has_run, plan=plan))
        blocker = devices.blocker or _bad_pin(draft, devices)
        current = [selection(target).device(device, plan) for device in devices.tuned]
        ahead = {
            image: [selection(target.with_image(image)).device(d, plan) for d in devices.tuned]
            for image in next_images(draft)
        }
    current = [_with_earlier(draft, each, list(ahead)) for each in current]
    return Outcomes(devices.tuned, current, ahead, blocker)


def _devices(draft: Draft, target: Target, is_done: Callable[[Device], bool]) -> Devices:
    before, nodes = draft.job.status, draft.seen.nodes.values()
    same = (before.observed_generation, before.image) == (draft.job.generation, draft.status.image)
    devices = choose_devices(target, before, nodes, draft.settings, is_done, same_work=same)
    draft.update(discovered=devices.discovered or None, left_out=devices.left_out or None)
    return devices


def _waiting(
    requests: TaskRequests, is_over: bool, device: Device, known: Sequence[DeviceStatus]
) -> DeviceOutcome:
    """Return the outcome while the model or image is unknown, and retain any running Job."""
    state = TaskState("Pending", "Planning", "Waiting for the model's shape and the image.")
    before = next((each for each in known if each.name == device.name), None)
    if before is None or is_over:
        return DeviceOutcome(device.name, state)
    requests.retain_job(before.job, shared=before.job_namespace is not None)
    state = replace(state, batch_job=before.job)
    return DeviceOutcome(device.name, state, None, before.job_namespace)


def _bad_pin(draft: Draft, devices: Devices) -> TaskState | None:
    names = [device.name for device in devices.tuned]
    if unknown := sorted(draft.spec.pin.keys() - {*names, *(run.device for run in draft.runs)}):
        message = f"spec.pin names {unknown[0][:63]}, but the devices are {', '.join(names)}."
        return TaskState("Failed", "PinRefused", one_line(message))
    return None


def _with_earlier(draft: Draft, outcome: DeviceOutcome, ahead: Sequence[str]) -> DeviceOutcome:
    current = outcome.saved and outcome.saved.run.id
    runs = {run.id: run for run in reversed(draft.runs) if run.device == outcome.name}
    others = (run for name, run in runs.items() if name != current and run.images[0] not in ahead)
    return replace(outcome, earlier=sorted(others, key=lambda run: -run.serial)[:_EARLIER_RUNS])
