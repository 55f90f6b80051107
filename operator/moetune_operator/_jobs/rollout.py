"""Counts a job's labelled pods, and decides which workloads to restart. Pure."""

from collections.abc import Sequence
from datetime import datetime

from moetune_operator._jobs.actions import JobAction, Observation, Restart, workload_of
from moetune_operator._jobs.publish import gpu_prefix
from moetune_operator._jobs.run_records import KeptRun
from moetune_operator._jobs.run_selection import DeviceOutcome
from moetune_operator._jobs.serving_pods import Server, restart_patch
from moetune_operator._kube.workloads import Workload
from moetune_operator._resource.spec import Device
from moetune_operator._resource.status import Pods, Status
from moetune_operator._runtime.actions import Agenda, one_line
from moetune_operator._tasks.state import TaskState

_WEBHOOK_LAG_SECONDS = 3  # New pods get the files only once the webhook has seen the status.


class Fleet:
    def __init__(
        self,
        seen: Observation,
        agenda: Agenda[JobAction],
        status: Status,
        devices: Sequence[Device],
        runs: Sequence[KeptRun],
    ) -> None:
        self._seen, self._agenda, self._status = seen, agenda, status
        self._devices, self._runs = devices, runs
        self.again_in: float | None = None

    def count(self) -> Pods:
        servers = self._seen.servers
        lacking = sum(server.lacks_files(self._status, self._gpus(server)) for server in servers)
        return Pods(labelled=len(servers), without_current_files=lacking)

    def roll_out(self, outcomes: Sequence[DeviceOutcome], *, allowed: bool) -> TaskState | None:
        """What stands in its way, if anything."""
        if not allowed:
            message = "The chart has rollout.enabled off, so rollout.policy cannot be OnChange."
            return TaskState("Blocked", "RestartFailed", message)
        if not (changed := self._status.files_changed):
            return None
        age = (self._seen.now - datetime.fromisoformat(changed)).total_seconds()
        if age < _WEBHOOK_LAG_SECONDS:
            self.again_in = _WEBHOOK_LAG_SECONDS - age
            return None
        unfinished = {o.name for o in outcomes if not o.kept and o.state.phase != "Failed"}
        groups: dict[Workload, list[Server]] = {}
        for server in self._seen.servers:
            if server.workload:
                groups.setdefault(server.workload, []).append(server)
        faults = [
            self._restart(workload, servers)
            for workload, servers in groups.items()
            # Once, and not again for each GPU type that its pods are on.
            if not any((self._under(server) or unfinished) & unfinished for server in servers)
        ]
        fault = next(filter(None, faults), None)
        return TaskState("Blocked", "RestartFailed", one_line(fault)) if fault else None

    def _restart(self, workload: Workload, servers: Sequence[Server]) -> str | None:
        name, status = self._seen.job.name, self._status
        stale = [each for each in servers if each.would_change(name, status, self._gpus(each))]
        body = workload_of(self._seen, self._agenda, workload) if stale else None
        if isinstance(body, dict) and (patch := restart_patch(body, name, status, stale)):
            what = "restart the {} {}".format(*workload)
            fault = self._agenda.attempt(Restart(what, workload, patch))
            return fault and f"Cannot {what}: {fault}"
        return None

    def _under(self, server: Server) -> set[str]:
        """The devices that its node is one of."""
        node = self._seen.nodes.get(server.node)
        return {device.name for device in self._devices if node and node.matches(device)}

    def _gpus(self, server: Server) -> tuple[str, ...]:
        """The prefixes of the keys that matter to it. On a node of no known type, all do."""
        if not (names := self._under(server)):
            return ("",)
        return tuple({gpu_prefix(kept.run) for kept in self._runs if kept.run.device in names})
