"""Builds the Kubernetes events for a change of status."""

from collections.abc import Sequence
from datetime import datetime

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import JOB_LABEL, KIND, Key, Manifest
from moetune_operator._resource.status import DeviceStatus, Status, timestamp
from moetune_operator._runtime import metrics

_MAX_MISSING = 8  # events for one job that does not exist
_Note = tuple[bool, str, str]  # whether it is a warning, its reason and its message


def of_change(job: TuningJob, new: Status, now: datetime) -> list[Manifest]:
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
    notes += [(False, "Restarted", f"Restarting {each}.") for each in _begun(old, new)]
    metadata = {"generateName": f"{job.name[:40].rstrip('.-')}-", "namespace": job.namespace}
    return [_event(metadata, job.reference, note, now) for note in notes]


def of_missing_job(job: Key, pods: Sequence[ServingPod], now: datetime) -> list[Manifest]:
    """Return an event on one pod of each workload whose label names a job that does not exist."""
    (namespace, name), found = job, []
    message = f"The label {JOB_LABEL} names {name}, but this namespace has no such {KIND}."
    for pod in {pod.owner: pod for pod in reversed(pods) if pod.job == name}.values():
        metadata = {"name": f"moetune-{pod.uid}", "namespace": namespace}  # so it is not repeated
        subject = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
        found.append(_event(metadata, subject, (True, "NoSuchJob", message), now))
    return found[:_MAX_MISSING]


def count_restarts(old: Status, new: Status) -> None:
    metrics.RESTARTS.inc(len(_begun(old, new)))
    failed = _restarts(new, is_recovering=True) - _restarts(old, is_recovering=True)
    metrics.FAILED_RESTARTS.inc(len(failed))


def _begun(old: Status, new: Status) -> list[str]:
    return sorted(_restarts(new, is_recovering=False) - _restarts(old, is_recovering=False))


def _restarts(status: Status, *, is_recovering: bool) -> set[str]:
    entries = status.rollout.restarting if status.rollout else ()
    return {each.workload for each in entries if each.is_recovering == is_recovering}


def _event(metadata: Manifest, subject: Manifest, note: _Note, now: datetime) -> Manifest:
    warning, reason, message = note
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": metadata,
        "involvedObject": subject | {"namespace": metadata["namespace"]},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "moetune"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }


def _device_note(device: DeviceStatus) -> _Note:
    text = device.message
    if device.phase == "Succeeded" and device.speedup:
        mean, best = device.speedup.mean, device.speedup.best
        text = f"{text} Tuned Triton is {mean:.3f}x on mean, {best:.3f}x at best."
    return device.phase in ("Blocked", "Failed"), device.reason, f"{device.name}: {text}"
