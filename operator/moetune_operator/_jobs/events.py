"""Builds the Kubernetes events for a change of status."""

from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import Manifest
from moetune_operator._resource.status import DeviceStatus, Status


def build_events(job: TuningJob, new: Status, now: str) -> list[Manifest]:
    old = job.status
    before = {device.name: (device.phase, device.reason, device.run) for device in old.devices}
    notes = [
        _device_note(device)
        for device in new.devices
        if device.phase != "Pending"
        and before.get(device.name) != (device.phase, device.reason, device.run)
    ]
    ready, was = new.condition("Ready"), old.condition("Ready")
    if ready and (was is None or was.reason != ready.reason):
        stalled = new.condition("Stalled")
        warning = stalled is not None and stalled.status == "True"
        if all(ready.reason != reason for _, reason, _ in notes):
            notes.append((warning, ready.reason, ready.message))
    return [build_event(job, *note, now) for note in notes]


def build_event(job: TuningJob, warning: bool, reason: str, message: str, now: str) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{job.name[:40].rstrip('.-')}-", "namespace": job.namespace},
        "involvedObject": job.reference | {"namespace": job.namespace},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "moetune"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def _device_note(device: DeviceStatus) -> tuple[bool, str, str]:
    text = device.message
    if device.phase == "Succeeded" and device.speedup:
        text = f"{device.speedup.mean:.3f}x on mean, {device.speedup.best:.3f}x at best. {text}"
    return device.phase in ("Blocked", "Failed"), device.reason, f"{device.name}: {text}"
