"""Defines what a job's reconcile observes, and the actions that it can decide on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from moetune_operator._injection.inject import Files
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.observe.traffic import Reading
from moetune_operator._jobs.observe.withdrawals import Withdrawal
from moetune_operator._kube.nodes import Node
from moetune_operator._kube.workloads import Workload
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import Manifest
from moetune_operator._resource.status import MountedPlugin
from moetune_operator._runtime.actions import Action, ActionPlan, Delete
from moetune_operator._runtime.run_store import Stored
from moetune_operator._runtime.settings import Timers
from moetune_operator._servers.gpu_room import GpuRequest
from moetune_operator._tasks.state import TaskState

TRIAL = "try "  # starts the key of an action that changes nothing, and may well be refused


@dataclass(frozen=True)
class Observation:
    job: TuningJob
    nodes: Mapping[str, Node]
    config_maps: Mapping[str, Manifest]
    states: Mapping[str, TaskState]  # by task request, for those that have been answered
    now: datetime
    serving_pods: Sequence[ServingPod] = ()
    traffic: Reading = None
    free_restarts: int = 0  # how many more of its workloads may restart now
    gpus: Mapping[str, GpuRequest] = field(default_factory=dict)  # of all pods, by UID
    timers: Timers = field(default_factory=Timers)
    withdrawals: Mapping[str, Withdrawal] = field(default_factory=dict)  # by ConfigMap name
    # These come from earlier actions of this reconcile: errors by action, and runs by request key.
    errors: Mapping[str, str] = field(default_factory=dict)
    stored: Mapping[str, Sequence[Stored]] = field(default_factory=dict)
    workloads: Mapping[Workload, Manifest | None] = field(default_factory=dict)
    probes: Mapping[str, Files] = field(default_factory=dict)  # by the name of the pod
    applied: Collection[str] = ()  # the keys of those that succeeded


@dataclass(frozen=True)
class Fetch(Action):
    workload: Workload


@dataclass(frozen=True)
class LookUp(Action):
    scopes: tuple[str, ...]
    request: str
    pin: str


@dataclass(frozen=True)
class SaveRun(Action):
    """Create a run's record."""

    record: Manifest
    reused: bool


@dataclass(frozen=True)
class Upload(Action):
    run: Run
    address: str | None = None  # set if its task has uploaded it, and it only has to be noted


@dataclass(frozen=True)
class Publish(Action):
    config_maps: list[Manifest]


@dataclass(frozen=True)
class Withdraw(Action):
    name: str
    withdrawal: Withdrawal


@dataclass(frozen=True)
class TryPlugin(Action):
    """Create a pod like this one with the plugin, as a dry run."""

    pod: str
    stand_in: Manifest  # in case there is no such pod
    plugin: MountedPlugin


@dataclass(frozen=True)
class Probe(Action):
    """Find out what a new pod like this one would get."""

    pod: str


@dataclass(frozen=True)
class Claim(Action):
    """Take one of the places for workloads that restart."""

    workload: str


@dataclass(frozen=True)
class PatchTemplate(Action):
    workload: Workload
    patch: Manifest


@dataclass(frozen=True)
class Evict(Action):
    pod: str
    uid: str
    dry_run: bool = False


@dataclass(frozen=True)
class DeletePod(Action):
    pod: str
    uid: str


RolloutAction = Probe | TryPlugin | Claim | PatchTemplate | Evict | DeletePod
JobAction = Fetch | LookUp | SaveRun | Upload | Publish | Withdraw | Delete | RolloutAction


def workload_of(
    seen: Observation, action_plan: ActionPlan[JobAction], workload: Workload
) -> Manifest | str | None:
    """Return the workload, or a text that says what is wrong, or None while it is being fetched."""
    if workload not in seen.workloads:
        error = action_plan.add(Fetch("read the {} {}".format(*workload), workload))
        return error and f"cannot be read: {error}"
    return seen.workloads[workload] or "does not exist"
