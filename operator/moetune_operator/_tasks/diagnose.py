"""Says in plain words why a Job's pod does not start, or why it ended."""

import re
from collections.abc import Iterator, Sequence

from moetune_operator._resource.names import Manifest

_WAITING = {
    "ErrImagePull": "The image {image} cannot be pulled",
    "ImagePullBackOff": "The image {image} cannot be pulled",
    "ErrImageNeverPull": "The image {image} is not on the node",
    "InvalidImageName": "{image} is no valid image name",
    "CreateContainerConfigError": "The pod cannot start: {message}",
    "CreateContainerError": "The pod cannot start: {message}",
}
_MOUNT_EVENTS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")


def condition(body: Manifest, kind: str, status: str = "True") -> Manifest | None:
    conditions = body.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)


def containers(pod: Manifest) -> Iterator[Manifest]:
    for key in ("initContainerStatuses", "containerStatuses"):
        yield from pod.get("status", {}).get(key, ())


def blocker(
    batch_job: Manifest, pod: Manifest, events: Sequence[Manifest]
) -> tuple[str, str] | None:
    """Return a reason and a message if something keeps the Job's pod from starting.

    `events` are those of the pending pod, or those of the Job if it has no pod.
    """
    last = max(events, key=_time_of, default={})
    said = last.get("message", "")
    if batch_job["spec"].get("suspend"):
        return "NotAdmitted", "The Job is held back, as by Kueue until its queue has room."
    if not pod and last.get("reason") == "FailedCreate":
        # Without the pod's name, which is new at each try.
        why = re.sub(r'^Error creating: (pods "[^"]*" is forbidden: )?', "", said)
        return "PodRefused", f"The API server refuses the pod: {why}"
    if scheduling := condition(pod, "PodScheduled", "False"):
        if scheduling.get("reason") == "SchedulingGated":
            return "NotAdmitted", "The pod has a scheduling gate, as from Kueue."
        why = re.split(r" (no new claims|preemption:)", scheduling.get("message", ""))[0]
        return "Unschedulable", f"The pod cannot be scheduled: {why}"
    for container in containers(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if template := _WAITING.get(waiting.get("reason")):
            text = template.format(image=container["image"], message=waiting.get("message"))
            return "PodCannotStart", f"{text}."
    if last.get("reason") in _MOUNT_EVENTS:
        return "PodCannotStart", f"The pod cannot start: {said}"
    return None


def exit_code(pod: Manifest) -> int:
    codes = (c.get("state", {}).get("terminated", {}).get("exitCode") for c in containers(pod))
    return next(filter(None, codes), 0)


def cause_of_death(pod: Manifest) -> str:
    if pod.get("status", {}).get("reason") == "DeadlineExceeded":
        return "The pod ran for longer than the chart's tuner.deadlineSeconds."
    for container in containers(pod):
        ended = container.get("state", {}).get("terminated", {})
        if ended.get("reason") == "OOMKilled":
            return "The pod ran out of memory. Raise spec.pod.resources."
        if ended.get("exitCode"):
            last_line: str = ended.get("message", "").strip().rpartition("\n")[2]
            if last_line.startswith("moetune: "):
                return last_line.removeprefix("moetune: ")
            if '"python3": executable file not found' in last_line:
                return f"The image {container['image']} has no python3, and so no engine."
            return f"The pod exited with {ended['exitCode']}: {last_line or 'it left no message'}"
    return str(pod.get("status", {}).get("message", ""))


def _time_of(event: Manifest) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
