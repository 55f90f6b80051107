"""Builds the Kubernetes events for a change of status."""

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import JOB_LABEL, KIND, Key, Manifest
from moetune_operator._resource.status import DeviceStatus, Status
from moetune_operator._runtime import metrics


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
    notes += [(False, "Restarted", f"Restarting {each}.") for each in _begun(old, new)]
    return [build_event(job, *note, now) for note in notes]


def count_restarts(old: Status, new: Status) -> None:
    metrics.RESTARTS.inc(len(_begun(old, new)))
    failed = _restarts(new, is_recovering=True) - _restarts(old, is_recovering=True)
    metrics.FAILED_RESTARTS.inc(len(failed))


def _begun(old: Status, new: Status) -> list[str]:
    return sorted(_restarts(new, is_recovering=False) - _restarts(old, is_recovering=False))


def _restarts(status: Status, *, is_recovering: bool) -> set[str]:
    entries = status.rollout.restarting if status.rollout else ()
    return {each.workload for each in entries if each.is_recovering == is_recovering}


def build_event(job: TuningJob, warning: bool, reason: str, message: str, now: str) -> Manifest:
    metadata = {"generateName": f"{job.name[:40].rstrip('.-')}-", "namespace": job.namespace}
    subject = job.reference | {"namespace": job.namespace}
    return _event(subject, warning, reason, message, now) | {"metadata": metadata}


def build_missing_job_event(job: Key, pod: ServingPod, now: str) -> Manifest:
    """Return an event on a pod whose label names no job. Its name keeps it from being repeated."""
    namespace, name = job
    message = f"The label {JOB_LABEL} names {name}, but this namespace has no such {KIND}."
    subject = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    return _event(subject | {"namespace": namespace}, True, "NoSuchJob", message, now) | {
        "metadata": {"name": f"moetune-{pod.uid}", "namespace": namespace}
    }


def _event(subject: Manifest, warning: bool, reason: str, message: str, now: str) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "involvedObject": subject,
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
        mean, best = device.speedup.mean, device.speedup.best
        text = f"{text} Tuned Triton is {mean:.3f}x on mean, {best:.3f}x at best."
    return device.phase in ("Blocked", "Failed"), device.reason, f"{device.name}: {text}"
