"""Reads how a Job is doing, from the Job, its pods and its report. The report is untrusted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from moetune._pod.task import ERROR, OUTPUT, PROGRESS
from moetune._progress import Progress
from moetune_operator._names import Manifest
from moetune_operator._status import Phase

_STUCK = {
    "ErrImagePull": "The image {image} cannot be pulled",
    "ImagePullBackOff": "The image {image} cannot be pulled",
    "ErrImageNeverPull": "The image {image} is not on the node",
    "InvalidImageName": "{image} is no valid image name",
    "CreateContainerConfigError": "The pod cannot start: {message}",
    "CreateContainerError": "The pod cannot start: {message}",
}


@dataclass(frozen=True)
class TaskState:
    phase: Phase
    reason: str
    message: str
    percent: int = 0
    job: str | None = None
    output: str = ""


def task_state(job: Manifest, pods: Sequence[Manifest], report: Mapping[str, str]) -> TaskState:
    name = job["metadata"]["name"]
    own = [pod for pod in pods if pod["metadata"]["labels"].get("job-name") == name]
    pod = max(own, key=lambda pod: pod["metadata"]["creationTimestamp"], default={})
    if _condition(job, "Complete"):
        return TaskState("Succeeded", "Succeeded", "", 100, name, report.get(OUTPUT, ""))
    if failure := _condition(job, "Failed"):
        message = report.get(ERROR) or _cause_of_death(pod) or failure.get("message", "")
        return TaskState("Failed", "TaskFailed", one_line(message), job=name)
    if obstacle := _obstacle(pod):
        return TaskState("Blocked", obstacle[0], one_line(obstacle[1]), job=name)
    if pod.get("status", {}).get("phase", "Pending") == "Pending":
        return TaskState("Pending", "Starting", "Waiting for the pod to start.", job=name)
    try:
        progress = Progress.model_validate_json(report.get(PROGRESS, ""))
    except ValidationError:
        progress = Progress(percent=0, text="starting")
    percent = min(max(progress.percent, 0), 99)
    return TaskState("Running", "Running", one_line(progress.text), percent, name)


def has_failed(job: Manifest) -> bool:
    return _condition(job, "Failed") is not None


def one_line(text: str) -> str:
    """Fit for a status and a terminal, whatever a pod wrote."""
    words = "".join(c if c.isprintable() else " " for c in text[:2000]).split()
    return " ".join(words)[:500]


def _condition(body: Manifest, kind: str, status: str = "True") -> Manifest | None:
    conditions = body.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def _containers(pod: Manifest) -> Iterator[Manifest]:
    for key in ("initContainerStatuses", "containerStatuses"):
        yield from pod.get("status", {}).get(key, ())


def _obstacle(pod: Manifest) -> tuple[str, str] | None:
    scheduling = _condition(pod, "PodScheduled", "False")
    if scheduling and scheduling.get("reason") == "Unschedulable":
        why = scheduling.get("message", "").partition(" preemption:")[0]
        return "Unschedulable", f"The pod cannot be scheduled: {why}"
    for container in _containers(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if template := _STUCK.get(waiting.get("reason")):
            text = template.format(image=container["image"], message=waiting.get("message"))
            return "PodCannotStart", f"{text}."
    return None


def _cause_of_death(pod: Manifest) -> str | None:
    for container in _containers(pod):
        ended = container.get("state", {}).get("terminated", {})
        if ended.get("reason") == "OOMKilled":
            return "The pod ran out of memory. Raise spec.pod.resources."
        if ended.get("exitCode"):
            last_line = ended.get("message", "").strip().rpartition("\n")[2]
            if last_line.startswith("moetune: "):
                return str(last_line.removeprefix("moetune: "))
            return f"The pod exited with {ended['exitCode']}: {last_line or 'it left no message'}"
    message: str | None = pod.get("status", {}).get("message")
    return message
