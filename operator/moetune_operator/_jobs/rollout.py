"""Counts a job's pods, and decides which workloads to restart. It has no side effects."""

from collections.abc import Sequence
from datetime import datetime

from moetune_operator._jobs.actions import JobAction, Observation, Restart, workload_of
from moetune_operator._jobs.publish import gpu_prefix
from moetune_operator._jobs.run_records import Run, SavedRun
from moetune_operator._jobs.run_selection import DeviceOutcome
from moetune_operator._jobs.serving_pods import ServingPod, restart_patch
from moetune_operator._kube.workloads import Workload
from moetune_operator._resource.spec import Device
from moetune_operator._resource.status import Pods, Status
from moetune_operator._runtime.actions import ActionPlan, one_line
from moetune_operator._tasks.state import TaskState

_WEBHOOK_LAG_SECONDS = 3  # New pods get the files only once the webhook has seen the status.


class Rollout:
    def __init__(
        self,
        seen: Observation,
        action_plan: ActionPlan[JobAction],
        status: Status,
        devices: Sequence[Device],
        runs: Sequence[SavedRun],
    ) -> None:
        self._seen, self._action_plan, self._status = seen, action_plan, status
        self._devices, self._runs = devices, runs
        self.pods = [pod for pod in seen.serving_pods if pod.node]
        self.again_in: float | None = None

    def count(self) -> Pods:
        lacking = sum(map(self.lacks_files, self.pods))
        return Pods(labelled=len(self.pods), without_current_files=lacking)

    def lacks_files(self, pod: ServingPod) -> bool:
        return pod.lacks_files(self._status, self._gpus(pod))

    def runs_for(self, published: Sequence[Run], pod: ServingPod) -> list[Run]:
        """Return the published runs of a pod's image, those of its own GPU type first."""
        images, devices = (
            {mount.images[0] for mount in pod.mounts(self._status)},
            self._devices_of(pod),
        )
        runs = (run for run in published if run.images[0] in images)
        return sorted(runs, key=lambda run: run.device not in devices)

    def withheld_file(self) -> str | None:
        """Return the name of a file that pods do not get, because GPU types share that name."""
        pods, mounts = self.pods, self._status.mounts[:1]
        if not pods:
            return next((f.name for m in mounts for f in m.files if f.node_selectors), None)
        withheld = (
            file.name
            for pod in pods
            for mount in pod.mounts(self._status)
            for file in mount.files
            if file.key.startswith(self._gpus(pod)) and not pod.facts.lands_on(file.node_selectors)
        )
        return next(withheld, None)

    def roll_out(self, outcomes: Sequence[DeviceOutcome], *, allowed: bool) -> TaskState | None:
        """Add the restarts that are due to the plan, and return what blocks them, if anything."""
        if not allowed:
            message = "The chart has rollout.enabled off, so rollout.policy cannot be OnChange."
            return TaskState("Blocked", "RestartFailed", message)
        if not (changed := self._status.files_changed):
            return None
        age = (self._seen.now - datetime.fromisoformat(changed)).total_seconds()
        if age < _WEBHOOK_LAG_SECONDS:
            self.again_in = _WEBHOOK_LAG_SECONDS - age
            return None
        over = ("Failed", "Succeeded")
        unfinished = {o.name for o in outcomes if not o.saved and o.state.phase not in over}
        groups: dict[Workload, list[ServingPod]] = {}
        for pod in self.pods:
            if pod.workload:
                groups.setdefault(pod.workload, []).append(pod)
        errors = [
            self._restart(workload, serving_pods)
            for workload, serving_pods in groups.items()
            # Wait for every GPU type that its pods are on, so that it is restarted only once.
            if not any((self._devices_of(pod) or unfinished) & unfinished for pod in serving_pods)
        ]
        error = next(filter(None, errors), None)
        return TaskState("Blocked", "RestartFailed", one_line(error)) if error else None

    def _restart(self, workload: Workload, serving_pods: Sequence[ServingPod]) -> str | None:
        name, status = self._seen.job.name, self._status
        stale = [each for each in serving_pods if each.would_change(name, status, self._gpus(each))]
        body = workload_of(self._seen, self._action_plan, workload) if stale else None
        if isinstance(body, dict) and (patch := restart_patch(body, name, status, stale)):
            what = "restart the {} {}".format(*workload)
            error = self._action_plan.add(Restart(what, workload, patch))
            return error and f"Cannot {what}: {error}"
        return None

    def _devices_of(self, pod: ServingPod) -> set[str]:
        """Return the names of the devices that the pod's node matches."""
        node = self._seen.nodes.get(pod.node)
        return {device.name for device in self._devices if node and node.matches(device)}

    def _gpus(self, pod: ServingPod) -> tuple[str, ...]:
        """Return the key prefixes of the pod's files. On an unknown GPU, all files count."""
        if not (names := self._devices_of(pod)):
            return ("",)
        return tuple({gpu_prefix(saved.run) for saved in self._runs if saved.run.device in names})
